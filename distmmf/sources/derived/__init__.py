"""Matrices that are computed block by block from a table or a graph, and never stored."""

from distmmf.sources.derived.covariances import correlation, covariance
from distmmf.sources.derived.diffusions import diffusion
from distmmf.sources.derived.laplacians import laplacian
from distmmf.sources.derived.point_kernels import kernel

__all__ = ["correlation", "covariance", "diffusion", "kernel", "laplacian"]
