import click
import pytest

from distmmf.answers import eigenvectors, ladder, racing
from distmmf.linalg import products


@pytest.fixture
def large(monkeypatch):
    """Matrices of a few hundred rows take the routes of those beyond memory."""
    monkeypatch.setattr(products, "_DRIVER_ENTRIES", 100**2)
    monkeypatch.setattr(products, "_DRIVER_NONZEROS", 0)
    monkeypatch.setattr(products, "_HELD_BYTES", 0)
    monkeypatch.setattr(ladder, "LARGEST_FACTOR_BYTES", 0)
    monkeypatch.setattr(ladder, "_NEIGHBOURS_COST", 700)
    monkeypatch.setattr(ladder, "FLOP_COST", 1e-4)
    monkeypatch.setattr(eigenvectors, "_SKETCH_COLUMNS", 128)
    monkeypatch.setattr(racing, "_SECONDS_BETWEEN_CHECKPOINTS", 0)


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(call, n)` runs the call until its product number n, where the user presses Ctrl-C."""

    def run(call, number):
        multiply = products.Multiplier.__call__

        def multiply_or_stop(self, x):
            if self.passes + 1 >= number:
                raise KeyboardInterrupt
            return multiply(self, x)

        with monkeypatch.context() as patch:
            patch.setattr(products.Multiplier, "__call__", multiply_or_stop)
            with pytest.raises((KeyboardInterrupt, click.Abort)):
                call()

    return run
