"""Builds a problem and a space from the arguments that scikit-learn's searches take."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, TimeSeriesSplit, check_cv
from sklearn.utils import assert_all_finite, check_random_state, indexable
from sklearn.utils.multiclass import type_of_target

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.problem import Problem, count_cells, count_rows
from jaxhpo_envs.families import FAMILY_NAMES, get_estimator_family
from jaxhpo_envs.families.base import get_non_default_params
from jaxhpo_envs.families.wide import get_unchanged_range_names, load_wide_space
from jaxhpo_envs.preprocessing.encoding import has_categories
from jaxhpo_envs.preprocessing.splits import Split, compute_row_width, compute_strata, make_splits
from jaxhpo_envs.preprocessing.targets import TargetUnit
from jaxhpo_envs.scoring.routing import Routed
from jaxhpo_envs.scoring.scorers import Scoring
from jaxhpo_envs.spaces import Dimension, Params, Space, as_space, load_space

DEFAULT_FOLD_COUNT = 5


def make_problem(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    objective: str | None = None,
    cv: Any = None,
    groups: Any = None,
    weights: Any = None,
    fit_params: Params | None = None,
    routed: Routed | None = None,
    score_training_rows: bool = False,
    scales_target: bool = False,
    random_state: Any = 0,
) -> Problem:
    """Validate the arguments of a search, and return its problem with the splits of `cv`.

    With metadata routing, `routed` replaces `groups`, `weights` and `fit_params`.
    """
    if not hasattr(estimator, "fit") or isinstance(estimator, type):
        raise JaxhpoError(f"The estimator must be an object with a fit method, got {estimator!r}.")
    if scoring is None and not hasattr(estimator, "score"):
        raise JaxhpoError(f"{type(estimator).__name__} has no score method, so give `scoring`.")
    y = np.asarray(y) if isinstance(y, range) else y
    X, y, groups, weights = indexable(X, y, groups, weights)
    parsed_scoring = Scoring.parse(scoring, objective)
    if weights is not None:
        weights = np.asarray(weights)
        parsed_scoring.warn_if_unweighted(estimator)
    if routed and not isinstance(cv, str):
        splitter = check_cv(cv, y, classifier=is_classifier(estimator))
        splits = _collect_splits(splitter.split(X, y, **routed.split))
    else:
        groups = routed.split.get("groups") if routed else groups
        splits = _create_splits(cv, X, y, groups, is_classifier(estimator), random_state)
    fit_params, score_params = (routed.fit, routed.score) if routed else (fit_params, None)
    return Problem(
        estimator,
        X,
        y,
        splits,
        parsed_scoring,
        weights,
        fit_params or {},
        score_training_rows,
        scales_target,
        score_params,
        groups=None if routed or groups is None else _encode_groups(groups),
        times=np.arange(count_rows(X) or 0) if isinstance(cv, TimeSeriesSplit) else None,
    )


def is_built_in(spec: Any) -> bool:
    """Return whether `spec` names a built-in space."""
    return spec is None or (isinstance(spec, str | Path) and str(spec) in ("wide", "paper"))


def needs_rescaling(estimator: Any, spec: Any, y: Any) -> bool:
    """Return whether the scale of `y` is outside what the built-in ranges in `spec` suit.

    Returns False if the user chose all the ranges, or set a value in the target's unit on
    `estimator`.
    """
    prefix, final_estimator = find_final_estimator(estimator)
    family = get_estimator_family(final_estimator)
    if not (family.name and is_regressor(final_estimator)) or y is None:
        return False
    space = resolve_space(estimator, spec, None)
    if not (is_built_in(spec) or get_unchanged_range_names(family, False, space, prefix)):
        return False
    unit = TargetUnit.from_target(y)
    low, high = family.target_scales
    is_extreme = unit.offset != 0 or unit.scale < low or unit.scale > high
    return is_extreme and family.unit_params.isdisjoint(
        family.get_pinned_params(_get_user_params(final_estimator))
    )


def resolve_space(
    estimator: Any, spec: Any, X: Any, searched_names: Collection[str] | None = None, y: Any = None
) -> Space:
    """Return the space for `spec`. A built-in one or a file applies to the final estimator.

    Args:
        searched_names: The hyperparameters of a study that is being resumed. A built-in space
            keeps exactly these, as an upgrade can change which values count as library defaults.
        y: The target. Without it, a space has no ranges that need a number of classes.
    """
    if isinstance(spec, Mapping):
        return as_space(_drop_excluded_ranges(estimator, spec))
    if isinstance(spec, list | tuple) and all(isinstance(subspace, Mapping) for subspace in spec):
        return as_space([_drop_excluded_ranges(estimator, subspace) for subspace in spec])
    if spec is not None and not isinstance(spec, str | Path):
        return as_space(spec)
    prefix, final_estimator = find_final_estimator(estimator)
    family, name = get_estimator_family(final_estimator), "wide" if spec is None else str(spec)
    if is_built_in(spec) and not family.name:
        raise JaxhpoError(
            f"There is no built-in space for {type(final_estimator).__name__}, so give one."
            f" There are some for: {', '.join(FAMILY_NAMES)}."
        )
    task = "classification" if is_classifier(final_estimator) else "regression"
    n_classes = len(pd.unique(np.ravel(y))) if task == "classification" and np.ndim(y) == 1 else 0
    space = load_space(family.get_space_file(name), task, has_categories(X), n_classes=n_classes)
    if is_built_in(spec):
        space = space.remove_encoder_params()
        pinned = family.get_pinned_params(_get_user_params(final_estimator))
        if searched_names is not None:
            values = final_estimator.get_params(deep=False) | pinned
            unprefixed_names = {name.rpartition("__")[2] for name in searched_names}
            pinned = {name: values[name] for name in values.keys() - unprefixed_names}
        space = space.fix_params(pinned)
    return space.add_prefix(prefix)


def builtin_space(estimator: Any, X: Any = None) -> dict[str, Any]:
    """Return the wide space that `SearchCV` would search, to extend or narrow.

    Args:
        estimator: An estimator of a built-in family, or a pipeline that ends in one. The
            hyperparameters that are set on it are omitted.
        X: The table. If it has categorical columns, the ranges for those are included.

    Returns:
        A dict from hyperparameter name, with the step's prefix in a pipeline, to its range.

    Raises:
        JaxhpoError: If `estimator` is not an estimator, or has no built-in space.
    """
    if isinstance(estimator, type) or not hasattr(estimator, "fit"):
        raise JaxhpoError(f"builtin_space takes an estimator, such as SVC(); got {estimator!r}.")
    return dict(resolve_space(estimator, None, X).ranges)


def _drop_excluded_ranges(estimator: Any, spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `spec` without the built-in ranges that its single-valued entries exclude."""
    prefix, final_estimator = find_final_estimator(estimator)
    if not (family := get_estimator_family(final_estimator)).name:
        return spec

    def get_builtin_ranges(user_params: Params) -> dict[str, Dimension]:
        space = load_wide_space(family, is_classifier(final_estimator)).fix_params(
            family.get_pinned_params(user_params)
        )
        return dict(space.add_prefix(prefix).ranges)

    user_params = _get_user_params(final_estimator)
    builtin_ranges = get_builtin_ranges(user_params)
    user_entries = {
        name: value
        for name, value in spec.items()
        if not isinstance(value, Dimension) or value != builtin_ranges.get(name)
    }
    for name, entry in user_entries.items():
        choices = getattr(entry, "choices", entry)
        if isinstance(choices, list | tuple) and len(choices) == 1:
            user_params[name.removeprefix(prefix)] = choices[0]
    remaining = get_builtin_ranges(user_params) | user_entries
    return {name: remaining[name] for name in spec if name in remaining}


def _get_user_params(model: Any) -> Params:
    return get_non_default_params(model, model.get_params(deep=False))


def _create_splits(
    cv: Any, X: Any, y: Any, groups: Any, is_classification: bool, seed: Any
) -> list[Split]:
    if is_classification and y is not None and np.asarray(y).dtype.kind == "f":
        assert_all_finite(np.asarray(y), input_name="y")
    stratify = is_classification and y is not None and type_of_target(y) in ("binary", "multiclass")
    group_codes = None if groups is None else _encode_groups(groups)
    if isinstance(cv, str):
        n_rows = count_rows(X) or 0
        group_codes = np.arange(n_rows) if group_codes is None else group_codes
        seed = check_random_state(seed).randint(2**31 - 1)
        strata = compute_strata(y, n_rows, stratify)
        width = compute_row_width(count_cells(X) // n_rows, strata.max() + 1 if stratify else 0)
        return make_splits(cv, strata, group_codes, seed, width)
    if groups is not None and (cv is None or isinstance(cv, Integral)):
        cv = (StratifiedGroupKFold if stratify else GroupKFold)(cv or DEFAULT_FOLD_COUNT)
    splitter = check_cv(cv, y, classifier=is_classification)
    splits = _collect_splits(splitter.split(X, y, groups))
    if group_codes is not None and any(
        np.isin(group_codes[valid], group_codes[train]).any() for train, valid in splits
    ):
        raise JaxhpoError(
            "cv puts rows of one group on both sides of a split. Give a number of folds, or a"
            " splitter that keeps groups together, such as GroupKFold."
        )
    return splits


def _encode_groups(groups: Any) -> np.ndarray:
    return pd.factorize(np.ravel(groups), use_na_sentinel=False)[0]


def _collect_splits(pairs: Iterable[Any]) -> list[Split]:
    splits = [(_to_row_indices(train), _to_row_indices(valid)) for train, valid in pairs]
    if not splits:
        raise JaxhpoError("cv gave no splits. Is it an iterator that was already used?")
    return splits


def _to_row_indices(rows: Any) -> np.ndarray:
    rows = np.asarray(rows)
    return np.flatnonzero(rows) if rows.dtype == bool else rows
