# The public names. Editors and type checkers read this list, and so does `__init__.py`.

from . import plot as plot
from .answers.determinants import logdet as logdet
from .answers.eigenvectors import eigenpairs as eigenpairs
from .answers.multiplying import multiply as multiply
from .answers.preconditioning import preconditioner as preconditioner
from .answers.scoring import leverage_scores as leverage_scores
from .answers.scoring import pick_features as pick_features
from .answers.scoring import scores as scores
from .answers.solving import solve as solve
from .compression.compress import compress as compress
from .compression.result import Compressed as Compressed
from .errors import DamagedStoreError as DamagedStoreError
from .errors import InputError as InputError
from .errors import NotAccurateEnoughError as NotAccurateEnoughError
from .errors import TooLargeError as TooLargeError
from .errors import TryAgainError as TryAgainError
from .loading import load as load
from .mmf.factorize import factorize as factorize
from .mmf.graph.compare import compare_graphs as compare_graphs
from .mmf.graph.export import graph_table as graph_table
from .mmf.graph.export import to_dot as to_dot
from .mmf.graph.export import to_networkx as to_networkx
from .mmf.graph.hierarchy import hierarchy as hierarchy
from .mmf.insert import insert as insert
from .mmf.paper.algorithms import batch_mmf as batch_mmf
from .mmf.paper.algorithms import incremental_mmf as incremental_mmf
from .mmf.paper.algorithms import insert_row as insert_row
from .mmf.result.factorization import Factorization as Factorization
from .ppca.estimators import PPCA as PPCA
from .ppca.estimators import FactorAnalysis as FactorAnalysis
from .sources import convert as convert
from .sources import correlation as correlation
from .sources import covariance as covariance
from .sources import diffusion as diffusion
from .sources import kernel as kernel
from .sources import laplacian as laplacian
from .sources import open_matrix as open_matrix
from .sources import open_table as open_table

__version__: str
