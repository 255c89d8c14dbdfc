"""Hyperparameters that refer to columns by position or name, for a model behind an encoder.

The encoder gets a `layout`, under which every input column keeps its position and name. Features
derived from dates and texts follow those columns, so a setting only has to be extended to them.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.output_names import list_derived_names
from jaxhpo_envs.preprocessing.spellings import normalize_name
from jaxhpo_envs.spaces import Params

# With LightGBM's aliases.
_MONOTONE = {"monotone_constraints", "monotone_constraint", "mc", "monotonic_cst"}
_INTERACTION = {"interaction_constraints", "interaction_cst"}
_CATEGORICAL = {
    *("categorical_features", "categorical_feature", "categorical_column", "cat_feature"),
    "cat_column",
}
# One value per column, which the features derived from that column inherit.
_INHERITED = {
    *("feature_weights", "feature_contri", "feature_contrib", "fc", "fp", "feature_penalty"),
    *("max_bin_by_feature", "cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled"),
}
_SETTINGS = {*_MONOTONE, *_INTERACTION, *_CATEGORICAL, *_INHERITED, "feature_types", "feature_name"}
# These values refer to no particular column.
_KEYWORDS = ("auto", "from_dtype", "pairwise", "no_interactions", "")

# Each input column's kind, in order; None for a constant or an identifier.
Kinds = Mapping[str, str | None]


def find_column_settings(params: Params) -> Params:
    """Return the items of `params`, nested ones included, that refer to particular columns."""
    return {
        name: value
        for name, value in params.items()
        if _strip_prefix(name) in _SETTINGS
        and value is not None
        and not (isinstance(value, str) and value in _KEYWORDS)
    }


def declares_categories(names: Iterable[str]) -> bool:
    """Return whether one of the settings `names` lists the model's categorical columns."""
    return any(_strip_prefix(name) in _CATEGORICAL for name in names)


def align_settings(
    settings: Params, kinds: Kinds, keyword_names: Collection[str]
) -> tuple[dict[str, list[str]], Params]:
    """Return the encoder's `layout`, and `settings` extended to the features of that layout.

    Args:
        settings: The estimator's own, from `find_column_settings`.
        keyword_names: Column settings that are keywords of `fit`. They reach the model
            unchanged, so if there are any, the layout has no derived features.
    """
    # The day of the week, say, would make predictions non-monotone in a constrained date.
    monotone_columns = _find_monotone_columns(settings, kinds)
    layout = {}
    for column, kind in kinds.items():
        is_single = keyword_names or column in monotone_columns
        names = [column, *([] if is_single else list_derived_names(column, kind))]
        layout[column] = list(map(_to_feature_name, names))
    return layout, {name: _extend_setting(name, value, layout) for name, value in settings.items()}


def align_searched_params(estimator: Any, params: Params) -> Params:
    """Return `params` with column settings extended to the `layout` of a pipeline's encoder."""
    encoder = estimator.steps[0][1] if isinstance(estimator, Pipeline) else None
    if not isinstance(encoder, TableEncoder) or encoder.layout is None:
        return params
    return params | {
        name: _extend_setting(name, value, encoder.layout)
        for name, value in find_column_settings(params).items()
    }


def _find_monotone_columns(settings: Params, kinds: Kinds) -> set[str]:
    columns = set()
    for name, value in settings.items():
        if _strip_prefix(name) not in _MONOTONE:
            continue
        is_named = isinstance(value, Mapping)
        directions = value.items() if is_named else zip(kinds, _parse_list(value), strict=False)
        for column in [normalize_name(column) for column, direction in directions if direction]:
            if kinds.get(column) in ("category", "text"):
                raise JaxhpoError(
                    f"{name} constrains the {kinds[column]} column {column!r}, whose order is"
                    " unknown. Convert it to numbers in that order, or set its constraint to 0."
                )
            columns.add(column)
    return columns


def _extend_setting(name: str, value: Any, layout: Mapping[str, Sequence[str]]) -> Any:
    name = _strip_prefix(name)
    if name in _INTERACTION:
        if isinstance(value, str):
            # Only the innermost brackets hold a group.
            return re.sub(
                r"(?<=\[)[^][]+(?=\])",
                lambda match: ",".join(map(str, _extend_group(_parse_list(match[0]), layout))),
                value,
            )
        return [_extend_group(group, layout) for group in value]
    if isinstance(value, Mapping):
        return {_to_feature_name(column): item for column, item in value.items()}
    if name in _CATEGORICAL and np.asarray(value).dtype != bool:
        return value if isinstance(value, str) else list(map(_rename_reference, value))
    items = _parse_list(value)
    # The library validates any other length. XGBoost pads monotone constraints with zeros.
    if len(items) == len(layout):
        default = "q" if name == "feature_types" else False if name in _CATEGORICAL else 0
        items += [
            item if name in _INHERITED else default
            for item, names in zip(items, layout.values(), strict=True)
            for _ in names[1:]
        ]
    return tuple(items) if name in _MONOTONE else items


def _extend_group(group: Iterable[Any], layout: Mapping[str, Sequence[str]]) -> list[Any]:
    """Add the features derived from the columns in `group`, by name or by index as those are."""
    references = list(map(_rename_reference, group))
    derived: list[Any] = []
    start = len(layout)
    for index, (column, *names) in enumerate(layout.values()):
        if column in references:
            derived += names
        elif index in references:
            derived += range(start, start + len(names))
        start += len(names)
    return references + derived


def _parse_list(value: Any) -> list[Any]:
    """Return `value` as a list. It may be a string of numbers, such as "(0,1,-1)"."""
    if not isinstance(value, str):
        return np.asarray(value).tolist()
    numbers = map(float, re.findall(r"[^][(),\s]+", value))
    return [int(number) if number.is_integer() else number for number in numbers]


def _rename_reference(reference: Any) -> Any:
    return _to_feature_name(reference) if isinstance(reference, str) else reference


def _to_feature_name(column: Any) -> str:
    """Return `column` with an underscore for each character that XGBoost or LightGBM rejects."""
    return re.sub(r'[][<{}":,]', "_", normalize_name(column))


def _strip_prefix(name: str) -> str:
    return name.rpartition("__")[2]
