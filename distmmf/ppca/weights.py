"""How much each feature counts: the user's weights, and standard deviations where those are divided out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.features import Features, same_coordinate
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.pooling import pooled_deviations
from distmmf.ppca.summary import Summary
from distmmf.sources.objects import is_instance

# A feature of this weight moves no component, but its loadings keep eight digits, so it can still be filled.
_LEAST_WEIGHT = 1e-8


@dataclass(frozen=True)
class Scaling:
    """Of the features that were observed at all. The arrays are (d,)."""

    units: np.ndarray
    """What each feature is divided by: its standard deviation, or 1."""
    weights: np.ndarray

    @classmethod
    def of(cls, summary: Summary, weights: np.ndarray | None, standardize: bool) -> Scaling:
        ones = np.ones(len(summary.mean))
        if weights is not None and np.isnan(weights).any():
            raise InputError(
                "a feature with values has NaN for a weight; give it a number, or 0 to ignore it"
            )
        if not standardize:
            return cls(ones, ones if weights is None else weights)
        units = pooled_deviations(summary.observed, summary.squares)
        if not summary.has_gaps:
            units = np.where(summary.squares > 0, np.sqrt(summary.squares / summary.samples), units)
        return cls(units, ones if weights is None else weights)

    @property
    def factors(self) -> np.ndarray:
        return self.weights / self.units

    @property
    def is_trivial(self) -> bool:
        return bool((self.factors == 1).all())

    @property
    def importance(self) -> np.ndarray:
        squares = (self.weights / self.weights.max()) ** 2
        return squares / squares.mean()

    def undo(self, scaled: Gaussian, isotropic: bool) -> Gaussian:
        """A model of the scaled features, in the table's own units.

        To PPCA, a feature of weight w is w² copies of itself. Factor analysis is the same at any scale.
        """
        importance = self.importance if isotropic else 1.0
        noise = scaled.noise * importance / self.factors**2
        return Gaussian(scaled.mean, scaled.loadings / self.factors[:, None], noise, importance)


def feature_weights(weights: Any, features: Features) -> np.ndarray | None:
    """(d,) from "coslat", or from an array, Series or DataArray. Those with labels are matched by them."""
    if weights is None:
        return None
    if isinstance(weights, str):
        values = _area_weights(features)
    elif is_instance(weights, "xarray", "DataArray") and features.layout:
        values = _on_grid(weights, features)
    elif is_instance(weights, "pandas", "Series") and features.labels is not None:
        values = _by_label(weights, features.labels)
    else:
        values = _by_place(weights, features)
    values = np.broadcast_to(values, features.shape).astype(float).ravel()
    if np.isinf(values).any() or (values < 0).any() or not (values > 0).any():
        raise InputError("weights must be finite, none of them negative, and not all zero")
    return np.maximum(values, _LEAST_WEIGHT * np.nanmax(values))


def _area_weights(features: Features) -> np.ndarray:
    """The square root of the cosine of the latitude, so that a cell's variance counts by its area."""
    coords = features.coordinates()
    units = {name: str(coord.attrs.get("units", "")).lower() for name, coord in coords.items()}
    found = [
        name
        for name, coord in coords.items()
        if coord.attrs.get("standard_name") == "latitude"
        or units[name].startswith(("degrees_n", "degree_n"))
        or name.lower() in ("lat", "lats", "latitude")
    ]
    if len(found) != 1:
        raise InputError(
            f'weights="coslat" needs one latitude among the features\' coordinates, which are {list(coords)}; '
            'name it "lat", or give the weights as an array'
        )
    latitude = _on_grid(coords[found[0]], features)
    degrees = np.rad2deg(latitude) if units[found[0]].startswith("rad") else latitude
    if (np.abs(degrees) > 90.001).any():
        raise InputError(f"the coordinate {found[0]!r} is no latitude in degrees: it reaches beyond ±90")
    return np.sqrt(np.cos(np.deg2rad(degrees)).clip(0))


def _on_grid(weights: Any, features: Features) -> np.ndarray:
    """An xarray object's values, with the grid's dimensions in the grid's order."""
    assert features.layout is not None
    sizes = dict(zip(features.layout.feature_dims, features.shape, strict=True))
    if any(sizes.get(dim) != size for dim, size in weights.sizes.items()):
        raise InputError(f"the weights have the dimensions {dict(weights.sizes)}, but the features {sizes}")
    for dim in set(weights.dims) & getattr(weights, "coords", {}).keys() & features.layout.coords.keys():
        if not same_coordinate(weights[dim].values, features.layout.coords[dim][1]):
            raise InputError(f"the weights' coordinate {dim!r} has other values than the table's; align them")
    return _numbers(getattr(weights, "variable", weights).set_dims(sizes).values)


def _by_label(weights: Any, labels: np.ndarray) -> np.ndarray:
    named, wanted = weights.set_axis(weights.index.astype(str)), labels.astype(str)
    if not named.index.is_unique:
        raise InputError("the weights name a feature twice; give each one weight")
    if (lacking := ~np.isin(wanted, named.index)).any():
        raise InputError(f"the weights have none for the feature {str(wanted[lacking][0])!r}")
    return _numbers(named.loc[wanted])


def _by_place(weights: Any, features: Features) -> np.ndarray:
    values = _numbers(weights)
    if values.shape == (features.count,):
        return values.reshape(features.shape)
    if values.ndim != len(features.shape) or any(
        size not in (1, wanted) for size, wanted in zip(values.shape, features.shape, strict=True)
    ):
        raise InputError(f"the weights have the shape {values.shape}, but the features {features.shape}")
    return values


def _numbers(values: Any) -> np.ndarray:
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f'weights must be numbers or "coslat": {error}') from None
