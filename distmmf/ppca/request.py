"""What is asked of a fit."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.features import Features
from distmmf.ppca.rotation import ROTATIONS
from distmmf.ppca.weights import feature_weights
from distmmf.sources.protocol import digest

NAMES = {"ppca": "PPCA", "factor_analysis": "FactorAnalysis"}
SOLVERS = ("auto", "exact", "iterative")
VARIATIONAL = "variational Bayes"
_DEFAULT_TOLERANCES = {"lanczos": 1e-7, VARIATIONAL: 1e-6, "quasi-newton": 1e-8}


@dataclass(frozen=True, eq=False)
class FitRequest:
    """The options of a fit, checked. The estimators document them."""

    kind: str = "ppca"
    n_components: int | float | str = "evidence"
    solver: str = "auto"
    tol: float | None = None
    max_iter: int = 1000
    standardize: bool = False
    weights: Any = None
    rotation: str | None = None
    promax_power: float = 4

    def __post_init__(self) -> None:
        wanted = self.n_components
        if isinstance(wanted, Integral) and not isinstance(wanted, bool) and wanted >= 0:
            object.__setattr__(self, "n_components", int(wanted))
        elif isinstance(wanted, Real) and 0 < wanted < 1:
            object.__setattr__(self, "n_components", float(wanted))
        elif not (isinstance(wanted, str) and wanted in ("evidence", "held-out")):
            raise InputError(
                'the components must be a count, a share of the variance between 0 and 1, "evidence" or '
                f'"held-out", not {wanted!r}'
            )
        if self.solver not in SOLVERS:
            raise InputError(f"the solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < np.inf):
            raise InputError(f"the tolerance must be a finite number, zero or more, not {self.tol!r}")
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise InputError(f"the limit on iterations must be a whole number from 1, not {self.max_iter!r}")
        if not isinstance(self.standardize, bool | np.bool_):
            raise InputError(f"standardize must be True or False, not {self.standardize!r}")
        if isinstance(self.weights, str) and self.weights != "coslat":
            raise InputError(f'the weights must be an array or "coslat", not {self.weights!r}')
        if self.rotation not in (None, *ROTATIONS):
            raise InputError(f"the rotation must be {' or '.join(ROTATIONS)}, not {self.rotation!r}")
        if not (isinstance(self.promax_power, Real) and 1 <= self.promax_power <= 20):
            raise InputError(f"the power of promax must be from 1 to 20, not {self.promax_power!r}")
        # NumPy's scalars are no JSON.
        for name, kind in {"tol": float, "max_iter": int, "standardize": bool, "promax_power": float}.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, kind(getattr(self, name)))

    @property
    def isotropic(self) -> bool:
        return self.kind == "ppca"

    def tolerance(self, method: str) -> float:
        return _DEFAULT_TOLERANCES[method] if self.tol is None else self.tol

    def for_features(self, features: Features) -> FitRequest:
        """With the weights checked against the features and, unless they are a name, as a (d,) array."""
        values = feature_weights(self.weights, features)
        return self if isinstance(self.weights, str) else replace(self, weights=values)

    def options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def equals(self, other: FitRequest) -> bool:
        return digest(*self.options().values()) == digest(*other.options().values())
