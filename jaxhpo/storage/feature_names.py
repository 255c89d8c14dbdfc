"""Readable feature names on a model that was fitted on the encoder's anonymous columns."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.vector_leaves import split_vector_leaves
from jaxhpo_envs.preprocessing.output_names import make_unique

# XGBoost rejects these characters in a feature name.
_XGBOOST_REPLACEMENTS = str.maketrans({"[": "(", "]": ")", "<": "\N{FULLWIDTH LESS-THAN SIGN}"})


def sanitize_feature_names(estimator: Any, names: Sequence[str]) -> np.ndarray:
    """Return `names` as distinct column names that the library of `estimator` accepts."""
    if get_estimator_family(estimator).name == "xgboost":
        names = [name.translate(_XGBOOST_REPLACEMENTS) for name in names]
    return np.array(make_unique(names), object)


def copy_with_feature_names(estimator: Any, names: np.ndarray) -> Any:
    """Return a copy of the fitted `estimator` that takes a DataFrame with the columns `names`."""
    family_name = get_estimator_family(estimator).name
    # Only these three hold names below the top level. A forest is too large to copy needlessly.
    is_booster = family_name in ("xgboost", "lightgbm", "hist_gradient_boosting")
    estimator = copy.deepcopy(estimator) if is_booster else copy.copy(estimator)
    if family_name == "xgboost":
        # SHAP reads only trees with scalar leaves.
        split_vector_leaves(estimator.get_booster())
        estimator.get_booster().feature_names = names.tolist()
    elif family_name == "lightgbm":
        _rename_lightgbm_features(estimator.booster_, names)
    elif family_name == "catboost":
        estimator.set_feature_names(names.tolist())
    else:
        estimator.feature_names_in_ = names
    if preprocessor := getattr(estimator, "_preprocessor", None):
        preprocessor.feature_names_in_ = names
        for step_name, _, column_mask in preprocessor.transformers:
            preprocessor.named_transformers_[step_name].feature_names_in_ = names[column_mask]
    return estimator


def _rename_lightgbm_features(booster: Any, names: np.ndarray) -> None:
    """Set `names` through the text format of `booster`, which allows no spaces or JSON escapes."""
    line = "feature_names=" + " ".join(re.sub(r'[\s"\\]', "_", name) for name in names)
    model_text = re.sub(r"(?m)^feature_names=.*$", line, booster.model_to_string(), count=1)
    booster.model_from_string(model_text)
