"""A wide table too large to hold: the same reduction over blocks of columns, then a pass for the axes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distmmf.ppca.held.digests import digest_rows, is_worth_a_kernel
from distmmf.ppca.solvers.spectrum import Spectrum
from distmmf.ppca.summary import Summary, checked_moments, contrasts, fill_gaps, root_of
from distmmf.sources.passes import Passes


class ColumnSummary(NamedTuple):
    """Of n rows and some columns."""

    observed: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    root: np.ndarray
    """Of the transposed centred columns: at most (n − 1, n − 1)."""
    digests: np.ndarray
    """(n,) these columns' share of each row's."""


def survey_columns(
    columns: Passes, weights: np.ndarray | None, standardize: bool
) -> tuple[Summary, Spectrum]:
    """The summary of the table as it is, and the spectrum of its weighted features."""
    samples, compiled = columns.source.shape[0], is_worth_a_kernel(columns.source)

    def reduce() -> ColumnSummary:
        shared = weights, standardize, compiled
        return columns.reduce("columns", "Reducing", ColumnSummary, _summarize, _join, *shared)

    def project(left: np.ndarray) -> np.ndarray:
        parts = columns.map("Projecting", _project, left, weights, standardize)
        return np.hstack(parts)[:, found.observed > 0]

    found, no_root = columns.job.checkpoint("columns", reduce, ColumnSummary), np.empty((0, 0))
    summary = Summary(np.asarray(samples), found.observed, found.mean, found.squares, no_root, found.digests)
    return summary, Spectrum.of_columns(found.root, samples, project)


def _summarize(
    block: np.ndarray, origin: tuple[int, int], weights: np.ndarray | None, standardize: bool, compiled: bool
) -> ColumnSummary:
    digests, moments = digest_rows(block, origin, compiled), checked_moments(block, origin)
    fill_gaps(block, moments)
    root = root_of(_scaled_contrasts(block, origin[1], weights, standardize).T)
    return ColumnSummary(moments.count, moments.mean, moments.squares, root, digests)


def _join(first: ColumnSummary, second: ColumnSummary) -> ColumnSummary:
    joined = ColumnSummary(*map(np.concatenate, zip(first, second, strict=True)))
    return joined._replace(root=root_of(joined.root), digests=first.digests + second.digests)


def _project(
    block: np.ndarray,
    origin: tuple[int, int],
    left: np.ndarray,
    weights: np.ndarray | None,
    standardize: bool,
) -> np.ndarray:
    if np.isnan(block).any():
        fill_gaps(block, checked_moments(block, origin))
    return left @ _scaled_contrasts(block, origin[1], weights, standardize)


def _scaled_contrasts(
    block: np.ndarray, left: int, weights: np.ndarray | None, standardize: bool
) -> np.ndarray:
    rows = contrasts(block)
    if standardize:
        deviations = np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(block))
        rows /= np.where(deviations > 0, deviations, 1)
    if weights is not None:
        rows *= np.nan_to_num(weights[left : left + block.shape[1]])
    return rows
