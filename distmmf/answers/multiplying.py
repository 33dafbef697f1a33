"""The product of any source with vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distmmf.answers.solving import Solution
from distmmf.jobs.job import Job
from distmmf.linalg.operands import as_real_rows
from distmmf.linalg.products import Multiplier
from distmmf.linalg.streaming import run_on_matrix
from distmmf.sources import Source, open_any
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client


def multiply(
    source: Any,
    x: Any,
    *,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Any:
    """The product `C x` in float64, in one pass over a matrix of any shape on the workers.

    Parameters
    ----------
    source : matrix of shape (r, m)
        Anything that `open_matrix` or `open_table` takes, or a derived matrix such as
        `distmmf.kernel(points, new_points=...)`.
    x : (m,) or (m, n) array
        A pandas object is matched to the matrix's columns by its index.
    memory_limit, scratch, client, **file_options
        As for `factorize`. With a `scratch` folder, an interrupted call resumes.

    Returns
    -------
    (r,) or (r, n) array
        A pandas object, indexed by the matrix's rows, if `x` was one.

    Examples
    --------
    >>> import distmmf
    >>> distmmf.multiply([[1, 2, 3], [4, 5, 6]], [1, 0, 1])
    array([ 4., 10.])
    """
    opened = open_any(source, **file_options)
    x = x.x if isinstance(x, Solution) else x
    rows, _ = as_real_rows(x, opened.shape[1], opened.column_labels, "vector")

    def body(prepared: Source, job: Job) -> np.ndarray:
        return Multiplier(prepared, job, repeats=False)(rows)

    product = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch).T
    if np.ndim(x) == 1:
        product = product[:, 0]
    if isinstance(x, pd.Series):
        return pd.Series(product, opened.row_labels, name=x.name)
    return pd.DataFrame(product, opened.row_labels, x.columns) if isinstance(x, pd.DataFrame) else product
