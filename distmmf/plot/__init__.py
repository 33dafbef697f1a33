"""Figures, drawn with Matplotlib. Each is readable for a dozen rows and, summarized, for a hundred thousand."""

from distmmf.plot.fit import errors, scores
from distmmf.plot.flow import flow
from distmmf.plot.levels import graph
from distmmf.plot.loadings import components
from distmmf.plot.matrices import matrix
from distmmf.plot.ppca import latent, spectrum

__all__ = ["components", "errors", "flow", "graph", "latent", "matrix", "scores", "spectrum"]
