"""Stable descriptions of a search's inputs, with which a study detects changes on resuming."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from jaxhpo.storage.database import Study
from jaxhpo.storage.descriptions import find_description_change
from jaxhpo.storage.fingerprints import (
    PARAMETERS,
    compute_fingerprint,
    find_change,
    get_estimator_params,
    summarize_parameters,
)
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.spaces import Params, Space
from jaxhpo_envs.spaces.dimensions import Categorical, Distribution


def to_json_value(value: Any) -> Any:
    """Return `value` if it is a JSON scalar, or else its `repr` without memory addresses."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", repr(value))


def to_json_params(params: Mapping[str, Any]) -> Params:
    """Return `params` with each value converted to a JSON scalar."""
    return {name: to_json_value(value) for name, value in params.items()}


def restore_params(stored: Params, point: np.ndarray | None, space: Space | None) -> Params:
    """Return `stored` with each object's description replaced by `space.decode(point)`'s value."""
    decoded = {} if point is None or space is None else space.decode(point)
    # The `repr` of an object can differ between releases of its library, so it is not compared.
    return stored | {
        name: value
        for name, value in decoded.items()
        if isinstance(stored.get(name), str)
        and isinstance(to_json_value(value), str)
        and not isinstance(value, str)
    }


def describe_space(space: Space) -> list[Any]:
    def describe_dimension(dimension: Any) -> list[Any]:
        if isinstance(dimension, Categorical):
            return list(map(to_json_value, dimension.choices))
        if isinstance(dimension, Distribution):
            return _compute_quantiles(dimension)
        return list(
            map(to_json_value, (dimension.low, dimension.high, dimension.log, dimension.step))
        )

    named_dimensions = [*((axis.name, axis.dimension) for axis in space.axes), *space.auto_sizes]
    return [
        [name, to_json_value(dict(dimension.when)), *describe_dimension(dimension)]
        for name, dimension in named_dimensions
    ]


def describe_estimator(estimator: Any) -> Params:
    """Map each parameter of `estimator` to a `repr`, or a nested estimator to its class name."""

    def describe_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(describe_value, value))
        return type(value).__name__ if hasattr(value, "get_params") else to_json_value(value)

    params = estimator.get_params()
    summaries = {
        prefix: summarize_parameters(type(owner), get_estimator_params(owner))
        for prefix, owner in ({"": estimator} | params).items()
        if hasattr(owner, "get_params") and not isinstance(owner, type)
    }
    return {PARAMETERS: summaries} | {
        name: repr(describe_value(value))
        for name, value in ({"class": estimator} | params).items()
        if not name.endswith("n_jobs")
    }


def compute_digest(*parts: Any) -> str:
    """Return the SHA-256 of the values in `parts`: arrays, tables, sparse matrices or lists."""
    import pandas as pd
    from scipy.sparse import issparse

    hasher = hashlib.sha256()
    for part in parts:
        if issparse(part):
            rows = part.tocsr()
            part = compute_digest(
                rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data
            )
        elif isinstance(part, pd.DataFrame):
            hashes = pd.util.hash_pandas_object(part, index=False).to_numpy()
            part = compute_digest(list(map(str, part.columns)), hashes)
        if isinstance(part, list | tuple) and not all(map(np.isscalar, part)):
            part = compute_digest(*part)
        values = np.asarray(part)
        if values.dtype.kind in "OSU":
            values = pd.util.hash_array(
                np.array([str(to_json_value(value)) for value in values.ravel()], object)
            )
        hasher.update(repr(values.shape).encode())
        hasher.update(np.ascontiguousarray(values).view(np.uint8).data)
    return hasher.hexdigest()


def require_same_inputs(study: Study, **inputs: Any) -> None:
    """Record `inputs` in a new `study`, or raise `JaxhpoError` if one of them has changed."""
    recorded = study.get_metadata("inputs")
    if recorded is None:
        study.set_metadata(inputs=inputs)
        return
    for name, value in inputs.items():
        if recorded.get(name) != value:
            raise _create_change_error(study, name)


def require_same_objects(
    study: Study, objects: Mapping[str, Any], describe: Callable[[], dict[str, Any]] = dict
) -> None:
    """Record the fingerprints of `objects` in a new `study`, or raise if one has changed.

    A study that predates fingerprints is compared once with the result of `describe`.
    """
    current = {name: compute_fingerprint(value) for name, value in objects.items()}
    stored, inputs = study.get_metadata("fingerprints"), study.get_metadata("inputs") or {}
    path = None
    if stored is not None:
        path = find_change(stored, current)
    elif objects.keys() <= inputs.keys():
        path = find_description_change(inputs, describe())
    if path:
        raise _create_change_error(study, *path)
    # After an upgrade, this records the parameters and bytecode that the stored tree lacks.
    if current != stored:
        study.set_metadata(fingerprints=current)


def require_same_space(study: Study, space: Space) -> None:
    """Raise if `space` has changed. A `study` without fingerprints is checked by its trials."""
    if study.get_metadata("fingerprints") is None:
        query = "SELECT params, point FROM trials WHERE kind = 'search' AND point IS NOT NULL"
        for params, point in study.fetch_rows(query):
            _require_same_decoding(study, space, json.loads(params), json.loads(point))
    require_same_objects(study, {"space": get_space_fields(space)})


def get_space_fields(space: Space) -> dict[str, Any]:
    """Return the fields that define `space`, by hyperparameter name."""
    named_dimensions: list[Any] = [
        *((axis.name, axis.dimension) for axis in space.axes),
        *space.auto_sizes,
    ]
    contents: dict[str, list[Any]] = {}
    for index, (name, dimension) in enumerate(named_dimensions):
        fields = {
            "when": dict(dimension.when),
            "start": dimension.start,
            "auto_size": index >= space.n_dims,
        }
        if isinstance(dimension, Categorical):
            fields["choices"] = dimension.choices
        elif isinstance(dimension, Distribution):
            fields["quantiles"] = _compute_quantiles(dimension)
        else:
            fields |= {"type": type(dimension).__name__, "log": dimension.log}
            # 1 and 1.0 are the same bound.
            for key in ("low", "high", "step", "start"):
                fields[key] = (
                    float(value) if isinstance(value := getattr(dimension, key), Real) else None
                )
        contents.setdefault(re.sub(r"\W|^(?=\d)", "_", str(name)), []).append(fields)
    return contents | {"names_in_order": [name for name, _ in named_dimensions]}


def _require_same_decoding(study: Study, space: Space, stored: Params, point: list[float]) -> None:
    if len(point) != space.n_dims:
        raise _create_change_error(study, "space", "the number of hyperparameters")
    decoded = to_json_params(space.decode(np.array(point, np.float32)))
    for name in sorted((stored.keys() | decoded.keys()) - dict(space.auto_sizes).keys()):
        # A forest's family stores the value that "auto" resolves to.
        if decoded.get(name) != "auto" and repr(decoded.get(name, ...)) != repr(
            stored.get(name, ...)
        ):
            raise _create_change_error(study, "space", name)


def _create_change_error(study: Study, name: str, *path: str) -> JaxhpoError:
    location = f" (in {' > '.join(path)})" if path else ""
    return JaxhpoError(
        f"The {name} has changed{location} since the study in {study.directory} began, so its"
        " scores could not be compared. Restore it, or start a study in another directory."
    )


def _compute_quantiles(dimension: Distribution) -> list[Any]:
    return [
        to_json_value(np.float32(dimension.decode(probability))) for probability in (0.1, 0.5, 0.9)
    ]
