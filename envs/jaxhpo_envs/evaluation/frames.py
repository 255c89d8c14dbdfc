"""Puts `TableEncoder` before a bare estimator that cannot take a DataFrame as it is."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, get_tags

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.preprocessing.column_settings import (
    Kinds,
    align_settings,
    declares_categories,
    find_column_settings,
)
from jaxhpo_envs.preprocessing.encoding import Encoding, TableEncoder, parse_informative_columns
from jaxhpo_envs.preprocessing.raw_table import RawTable, to_pandas
from jaxhpo_envs.spaces import Categorical, Params
from jaxhpo_envs.spaces.space import Axis

# The settings that decide which columns a model of trees accepts.
_INPUT_PARAMS = ("enable_categorical", "categorical_features", "max_bins", "missing")
# Keywords of `fit` that hold validation rows.
_VALIDATION_KEYWORDS = ("eval_set", "eval_X", "X_val")
_MIN_PROBE_ROWS = 2


def add_encoder_if_needed(estimator: Any, X: Any, axes: Sequence[Axis], keywords: Params) -> Any:
    """Return `estimator` if it accepts `X`, or else a pipeline of an encoder and it as "model".

    Args:
        axes: The axes of the space. No encoder is added if one of their choices makes `X`
            acceptable.
        keywords: The keyword arguments of `fit`.
    """
    family = get_estimator_family(estimator)
    is_frame = isinstance(X, pd.DataFrame) or hasattr(X, "__arrow_c_stream__")
    if not (family.name and is_frame and len(getattr(X, "columns", ())) and len(X) > 1):
        return estimator
    is_accepted = family.accepts_frame(estimator, X, [*keywords, *(axis.name for axis in axes)])
    if is_accepted or get_tags(estimator).input_tags.pairwise:
        return estimator
    if is_accepted is None and _accepts_frame(estimator, X):
        return estimator
    probes = (
        clone(estimator).set_params(**{axis.name: choice})
        for axis in axes
        if axis.name in _INPUT_PARAMS and isinstance(axis.dimension, Categorical)
        for choice in axis.dimension.choices
    )
    if any(_accepts_frame(probe, X) for probe in probes):
        return estimator
    for name in _VALIDATION_KEYWORDS:
        if keywords.get(name) is not None:
            raise JaxhpoError(
                f"{type(estimator).__name__} cannot take this DataFrame as it is, and {name} would"
                " not fit its columns once they are encoded. Encode them yourself, as with"
                " jaxhpo.TableEncoder."
            )
    encoding: Encoding = "scaled"
    if (enabled := family.enable_categories(estimator)) is not None:
        estimator, encoding = enabled, "categories"
    elif family.encoding != "scaled":
        categories = pd.DataFrame({"kind": pd.Categorical(["a", "b"])})
        encoding = "categories" if _accepts_rows(estimator, categories) else "codes"
    task = "classification" if is_classifier(estimator) else "regression"
    # From all the rows, so that every split reads a column in the same way.
    useful_kinds = parse_informative_columns(X).kinds
    kinds = {column: useful_kinds.get(column) for column in RawTable.from_frame(X).columns}
    encoder = TableEncoder(encoding, task, kinds=useful_kinds)
    return _build_pipeline(encoder, estimator, kinds, [axis.name for axis in axes], keywords)


def build_member_pipeline(estimator: Any, task: str, kinds: Kinds, names: list[str]) -> Pipeline:
    """Return a user's `estimator` behind an encoder, for a table that has already been read.

    Args:
        kinds: Of every column of the user's table, including those that were left out.
        names: The hyperparameters that are searched.
    """
    family = get_estimator_family(estimator)
    # Only the boosters that the command line creates are configured for categorical columns.
    encoding: Encoding = "codes" if family.name and family.encoding != "scaled" else "scaled"
    text = tuple(column for column, kind in kinds.items() if kind == "text")
    encoder = TableEncoder(encoding, task, text)
    return _build_pipeline(encoder, estimator, kinds, names, {})


def _build_pipeline(
    encoder: TableEncoder, estimator: Any, kinds: Kinds, names: list[str], keywords: Params
) -> Pipeline:
    """Chain `encoder` and `estimator`, aligning the settings that refer to columns.

    `names` are the searched hyperparameters, and `keywords` the keyword arguments of `fit`.
    """
    settings = find_column_settings(estimator.get_params())
    keyword_names = list(find_column_settings(keywords))
    setting_names = [*settings, *keyword_names, *find_column_settings(dict.fromkeys(names, True))]
    if setting_names:
        encoder.layout, settings = align_settings(settings, kinds, keyword_names)
        estimator = clone(estimator).set_params(**settings)
        if declares_categories(setting_names):
            encoder.encoding = "categories"
        elif encoder.encoding == "scaled":
            encoder.encoding = "codes"
    return Pipeline([("encode", encoder), ("model", estimator)])


def _accepts_frame(estimator: Any, X: Any) -> bool:
    """Return whether `estimator` accepts `X`, by fitting on a subset of its rows.

    The subset has each column's first missing and first present value, and then also every distinct
    non-numeric value.
    """
    frame = to_pandas(X)
    non_numeric = frame.select_dtypes(exclude=["number", "bool"])
    # LightGBM aborts the process on an Arrow column that it does not support.
    if (
        frame is not X
        and len(non_numeric.columns)
        and get_estimator_family(estimator).name == "lightgbm"
    ):
        return False
    missing_mask, probe_mask = frame.isna().to_numpy(), np.arange(len(frame)) < _MIN_PROBE_ROWS
    probe_mask[missing_mask.argmax(axis=0)] = probe_mask[missing_mask.argmin(axis=0)] = True
    if not _accepts_rows(estimator, _safe_indexing(X, np.flatnonzero(probe_mask))):
        return False
    for _, column in non_numeric.items():
        probe_mask |= ~column.duplicated().to_numpy()
    return non_numeric.empty or _accepts_rows(
        estimator, _safe_indexing(X, np.flatnonzero(probe_mask))
    )


def _accepts_rows(estimator: Any, rows: Any) -> bool:
    """Return whether the library of `estimator` accepts `rows`, which varies with its version."""
    family, settings = get_estimator_family(estimator), estimator.get_params()
    try:
        with warnings.catch_warnings(action="ignore"):
            if family.encoding == "scaled":
                check_array(rows, dtype=np.float64)
                return True
            # A new model of one tree, which no other setting can make slow or invalid.
            model = family.create_estimator("regression", 0)
            minimal_params = {"n_estimators": 1, "max_iter": 1, "n_jobs": 1}
            probe_params = minimal_params | {
                name: settings[name] for name in _INPUT_PARAMS if name in settings
            }
            model.set_params(
                **{name: probe_params[name] for name in probe_params.keys() & model.get_params()}
            )
            model.fit(rows, np.zeros(len(rows)))
    except Exception:
        return False
    return True
