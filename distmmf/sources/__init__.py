"""Matrices and tables that can be read in blocks: in memory, in files, or computed from other data."""

from distmmf.sources.absent import check_absent_chunks
from distmmf.sources.conversion import convert
from distmmf.sources.derived import correlation, covariance, diffusion, kernel, laplacian
from distmmf.sources.marks import ChunkChanges, compare_marks
from distmmf.sources.opening import open_any, open_matrix, open_table
from distmmf.sources.panels import PanelPlan, Panels, open_panels, plan_panels
from distmmf.sources.protocol import Layout, Source, describe_entry
from distmmf.sources.symmetry import ensure_symmetric, rounding_tolerance

__all__ = [
    "ChunkChanges",
    "Layout",
    "PanelPlan",
    "Panels",
    "Source",
    "check_absent_chunks",
    "compare_marks",
    "convert",
    "correlation",
    "covariance",
    "describe_entry",
    "diffusion",
    "ensure_symmetric",
    "kernel",
    "laplacian",
    "open_any",
    "open_matrix",
    "open_panels",
    "open_table",
    "plan_panels",
    "rounding_tolerance",
]
