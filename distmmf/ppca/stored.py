"""A model as the contents of a store. Arrays keep the features' grid, so xarray opens them as maps."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from distmmf.errors import DamagedStoreError, InputError
from distmmf.ppca.features import Features
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.model import NAMES, Model, Outcome, Request, Solution, select_active
from distmmf.ppca.solvers.summary import Summary
from distmmf.sources import Layout
from distmmf.sources.labels import as_labels
from distmmf.store import Contents

# Name: the dimensions before the features'.
_OVER_FEATURES = {
    "mean": (),
    "components": ("component",),
    "loadings": ("component",),
    "noise": (),
    "observed_count": (),
    "observed_mean": (),
    "observed_squares": (),
    "root": ("root_row",),
}
_RESERVED = {
    *_OVER_FEATURES,
    "component",
    "root_row",
    "labels",
    "spectrum",
    "rank",
    "log_likelihoods",
    "step",
}


def to_contents(model: Model) -> Contents:
    solution, seen, features = model.solution, model.seen, model.features
    gaussian, layout = solution.gaussian, features.layout
    over_features = {
        "mean": model.restore(gaussian.mean),
        "components": model.restore(solution.axes),
        "loadings": model.restore(gaussian.loadings.T),
        "noise": model.restore(gaussian.noise),
        "observed_count": seen.observed,
        "observed_mean": seen.mean,
        "observed_squares": seen.squares,
    }
    if seen.has_root:
        over_features["root"] = seen.root
    if features.labels is not None:
        over_features["labels"] = features.labels
    dims = tuple(map(_stored_name, layout.feature_dims)) if layout else ("feature",)
    arrays = {
        name: ((*_OVER_FEATURES.get(name, ()), *dims), values.reshape(*values.shape[:-1], *features.shape))
        for name, values in over_features.items()
    }
    arrays["spectrum"] = (("rank",), solution.spectrum)
    arrays["log_likelihoods"] = (("step",), solution.log_likelihoods)
    attrs = model.summary() | {"options": asdict(model.request), "batches": model.batches}
    if layout:
        for name, (along, values) in layout.coords.items():
            values = as_labels(values.ravel()).reshape(values.shape)
            arrays[_stored_name(name)] = (tuple(map(_stored_name, along)), values)
        coords = {str(name): list(along) for name, (along, _) in layout.coords.items()}
        attrs["layout"] = {
            "sample_dim": layout.sample_dim,
            "dims": list(layout.feature_dims),
            "coords": coords,
        }
    return Contents(arrays, attrs)


def from_contents(contents: Contents) -> Model:
    if (kind := contents.attrs.get("kind")) not in NAMES:
        raise InputError(f"the store holds a result of kind {kind!r}, not a PPCA or factor analysis model")
    try:
        return _read({name: values for name, (_, values) in contents.arrays.items()}, contents.attrs)
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedStoreError(f"the store holds no valid model ({error!r}); fit it again") from None


def _read(arrays: dict[str, np.ndarray], attrs: dict[str, Any]) -> Model:
    shape, width = arrays["mean"].shape, arrays["mean"].size
    flat = {
        name: np.ascontiguousarray(arrays[name]).reshape(*arrays[name].shape[: len(before)], width)
        for name, before in (_OVER_FEATURES | {"labels": ()}).items()
        if name in arrays
    }
    seen = Summary(
        np.asarray(int(attrs["samples"])),
        flat["observed_count"],
        flat["observed_mean"],
        flat["observed_squares"],
        flat.get("root", np.empty((0, 0))),
    )
    mean, axes, loadings, noise = parameters = [
        select_active(flat[name], seen.observed > 0) for name in ("mean", "components", "loadings", "noise")
    ]
    if not (
        all(np.isfinite(each).all() for each in parameters)
        and noise.min() > 0
        and axes.shape == loadings.shape
    ):
        raise ValueError("its parameters are out of range")
    outcome = Outcome(**{each.name: attrs[each.name] for each in fields(Outcome)})
    solution = Solution(
        Gaussian(mean, loadings.T, noise), axes, arrays["spectrum"], outcome, arrays["log_likelihoods"]
    )
    layout = None
    if grid := attrs.get("layout"):
        coords = {name: (tuple(along), arrays[_stored_name(name)]) for name, along in grid["coords"].items()}
        layout = Layout(grid["sample_dim"], tuple(grid["dims"]), shape, coords)
    run: dict[str, Any] = {key: attrs[key] for key in ("timings", "provenance") if key in attrs}
    features = Features(width, flat.get("labels"), layout)
    return Model(Request(**attrs["options"]), solution, features, seen, list(attrs["batches"]), run)


def _stored_name(name: str) -> str:
    """The user's name, unless it is one of ours or would not do as a folder's."""
    name = str(name)
    return name if name.isidentifier() and name not in _RESERVED else f"x_{name.encode().hex()}"
