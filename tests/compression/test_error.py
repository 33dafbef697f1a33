"""An error that the held-out columns cannot tell closely is found another way."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import distmmf
from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.deflation import no_low_rank
from distmmf.compression.error import DenseGauge
from distmmf.compression.rounding import Unrounded
from distmmf.jobs.job import run_job
from distmmf.mmf.engine.sketch import sketch_matrix


@pytest.mark.parametrize(("size", "rank", "is_exact"), [(1200, 2, True), (4200, 40, False)])
def test_an_error_of_low_rank(size, rank, is_exact):
    factor = np.random.default_rng(0).standard_normal((size, rank), np.float32)
    source, norm = distmmf.open_matrix(factor @ factor.T), float(np.linalg.norm(factor.T @ factor))
    nothing = Unrounded(no_low_rank(size), np.zeros(size), csr_array((size, size)))
    zero = Approximation(Basis.unrotated(np.arange(size)), nothing.round(1.0))

    def body(job):
        gauge = DenseGauge(source, sketch_matrix(source, job, seed=0), norm, job)
        estimate = gauge.estimate(zero)
        return estimate, gauge.confirm(zero, estimate), "Measuring the error" in job.runner.timings

    estimate, confirmed, took_a_pass = run_job(body, input_bytes=0)
    assert abs(estimate.value - 1) < 4 * estimate.standard_error
    assert took_a_pass == is_exact
    assert estimate.value != confirmed == pytest.approx(1, rel=1e-6 if is_exact else 0.015)
