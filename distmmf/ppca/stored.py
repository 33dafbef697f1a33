"""A model as the contents of a store. Arrays keep the features' grid, so xarray opens them as maps."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from distmmf.errors import DamagedStoreError, InputError
from distmmf.ppca.features import Features
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.held.ledger import Ledger
from distmmf.ppca.model import Model, ModelSolution, Outcome, select_active
from distmmf.ppca.request import NAMES, FitRequest
from distmmf.ppca.summary import Summary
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
    "uncertainty": ("parameter_pair",),
    "importance": (),
    "scale": (),
    "weights": (),
    "rotated_components": ("component",),
}
_RESERVED = {
    *_OVER_FEATURES,
    "component",
    "root_row",
    "parameter_pair",
    "rotation",
    "held_row",
    "row_digests",
    "row_labels",
    "unrotated_component",
    "labels",
    "spectrum",
    "rank",
    "log_likelihoods",
    "step",
}
_FITTED = ("mean", "components", "loadings", "noise", "uncertainty", "importance", "scale")
_DESCRIPTION = ("name", "attrs", "coord_attrs")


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
    if gaussian.uncertainty is not None:
        over_features["uncertainty"] = model.restore(gaussian.uncertainty)
    if (solution.scale != 1).any():
        over_features["scale"] = model.restore(solution.scale)
    if np.any(gaussian.importance != 1):
        over_features["importance"] = model.restore(np.asarray(gaussian.importance))
    if model.rotation is not None:
        over_features["rotated_components"] = model.restore(model.components.axes)
    options = model.request.options()
    if isinstance(options["weights"], np.ndarray):
        over_features["weights"] = options.pop("weights")
    if features.labels is not None:
        over_features["labels"] = features.labels
    dims = tuple(map(_stored_name, layout.feature_dims)) if layout else ("feature",)
    arrays = {
        name: ((*_OVER_FEATURES.get(name, ()), *dims), values.reshape(*values.shape[:-1], *features.shape))
        for name, values in over_features.items()
    }
    arrays["spectrum"] = (("rank",), solution.spectrum)
    arrays["log_likelihoods"] = (("step",), solution.log_likelihoods)
    arrays["row_digests"] = (("held_row",), model.ledger.digests)
    if model.ledger.labels is not None:
        arrays["row_labels"] = (("held_row",), model.ledger.labels)
    if model.rotation is not None:
        arrays["rotation"] = (("unrotated_component", "component"), model.rotation)
    attrs = model.summary() | {
        "options": options,
        "redundancy": gaussian.redundancy,
        "tables": model.ledger.tables,
    }
    if layout:
        for name, (along, values) in layout.coords.items():
            values = as_labels(values.ravel()).reshape(values.shape)
            arrays[_stored_name(name)] = (tuple(map(_stored_name, along)), values)
        coords = {str(name): list(along) for name, (along, _) in layout.coords.items()}
        attrs["layout"] = {
            "sample_dim": layout.sample_dim,
            "dims": list(layout.feature_dims),
            "coords": coords,
            **{name: getattr(layout, name) for name in _DESCRIPTION},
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
    layout = _take_layout(arrays, attrs["layout"], shape) if attrs.get("layout") else None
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
    solution = _read_solution(
        {name: select_active(flat[name], seen.observed > 0) for name in _FITTED if name in flat},
        arrays,
        attrs,
    )
    run: dict[str, Any] = {key: attrs[key] for key in ("timings", "provenance") if key in attrs}
    features = Features(width, flat.get("labels"), layout)
    ledger = Ledger()
    if "row_digests" in arrays:
        ledger = Ledger(arrays["row_digests"], arrays.get("row_labels"), list(attrs["tables"]))
    request = FitRequest(**{"weights": flat.get("weights")} | attrs["options"])
    return Model(request, solution, features, seen, ledger, run, arrays.get("rotation"))


def _take_layout(arrays: dict[str, np.ndarray], grid: dict[str, Any], shape: tuple[int, ...]) -> Layout:
    """The coordinates leave `arrays`, because in format 1 they may bear names that have since become ours."""
    coords = {
        name: (tuple(along), arrays.pop(_stored_name(name) if _stored_name(name) in arrays else name))
        for name, along in grid["coords"].items()
    }
    described = {name: grid[name] for name in _DESCRIPTION if name in grid}
    return Layout(grid["sample_dim"], tuple(grid["dims"]), shape, coords, **described)


def _read_solution(
    fitted: dict[str, np.ndarray], arrays: dict[str, np.ndarray], attrs: dict[str, Any]
) -> ModelSolution:
    """What a store lacks, as those of format 1 do, has the value under which it changes nothing."""
    mean, axes, loadings, noise = (fitted[name] for name in ("mean", "components", "loadings", "noise"))
    if not (
        all(np.isfinite(each).all() for each in fitted.values())
        and noise.min() > 0
        and axes.shape == loadings.shape
    ):
        raise ValueError("its parameters are out of range")
    gaussian = Gaussian(
        mean,
        loadings.T,
        noise,
        fitted.get("importance", 1.0),
        fitted.get("uncertainty"),
        attrs.get("redundancy", 1.0),
    )
    outcome = Outcome(**{each.name: attrs[each.name] for each in fields(Outcome) if each.name in attrs})
    scale = fitted.get("scale", np.ones(len(mean)))
    return ModelSolution(gaussian, scale, axes, arrays["spectrum"], outcome, arrays["log_likelihoods"])


def _stored_name(name: str) -> str:
    """The user's name, unless it is one of ours or would not do as a folder's."""
    name = str(name)
    return name if name.isidentifier() and name not in _RESERVED else f"x_{name.encode().hex()}"
