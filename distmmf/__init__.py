"""Multiresolution matrix factorization and probabilistic PCA for matrices larger than memory."""

import lazy_loader

__version__ = "0.2.0"

# Names load on first use: the numerical stack takes seconds to import, and `distmmf --help` needs none of it.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# The plots need an extra, which listing or importing all names should not.
__all__.remove("plot")
__dir__ = __all__.copy
