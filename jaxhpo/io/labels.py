"""Encoding of the target: the task, the classes and the positive class."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.preprocessing import literals, spellings

MAX_CLASSES = 1000
_MAX_NUMERIC_CLASSES = 20
# The largest target whose squared errors can still be summed.
_MAX_TARGET_MAGNITUDE = 1e150
_NEGATIVE_POSITIVE_PAIRS = [
    *zip(spellings.FALSE_LITERALS, spellings.TRUE_LITERALS, strict=True),
    *(("0", "1"), ("-1", "1"), ("-", "+"), ("neg", "pos"), ("negative", "positive")),
    *(("nein", "ja"), ("nee", "ja"), ("nej", "ja"), ("non", "oui"), ("no", "si"), ("no", "sí")),
    *(("não", "sim"), ("falsch", "wahr"), ("faux", "vrai"), ("absent", "present")),
]


def unwrap_nullable(y: Any) -> Any:
    """Return pandas labels `y` in a NumPy dtype, as scikit-learn casts nullable ones to float.

    Labels with a missing value, and any other `y`, are returned unchanged.
    """
    if isinstance(y, pd.DataFrame):
        return y.apply(unwrap_nullable)
    dtype = getattr(getattr(y, "dtype", None), "numpy_dtype", None)
    is_nullable = dtype is not None and dtype.kind in "biu"
    return y.astype(dtype) if is_nullable and not pd.isna(y).any() else y


def has_numeric_classes(labels: pd.Series, task: str | None) -> bool:
    """Return whether the numbers in `labels` denote classes, given `task` or else by inference."""
    if not pd.api.types.is_numeric_dtype(labels) or task:
        return task == "classification" and pd.api.types.is_numeric_dtype(labels)
    distinct_labels = labels.dropna().unique()
    return len(distinct_labels) <= _MAX_NUMERIC_CLASSES and not (distinct_labels % 1).any()


def require_unambiguous_missing(labels: pd.Series, label_texts: pd.Series) -> None:
    """Raise `JaxhpoError` if one of `label_texts` could be either a class or a missing value."""
    counts = label_texts.value_counts()
    counts = counts[counts > 0]
    lowered = counts.index.astype("str").str.lower()
    if labels.dtype == "category":
        # Among words, "None" is a class, and so is any other that is about as common as the rest.
        is_missing = lowered.isin(
            set(literals.NON_TEXT_MISSING_LITERALS) - {"none", "-" * ("+" in lowered)}
        )
        is_rare = 2 * counts[is_missing].sum() < counts[~is_missing].mean()
        is_missing &= is_rare or _find_affirmative_index(lowered[~is_missing].tolist()) is not None
    else:
        is_missing = lowered == "none"
    if words := sorted(counts.index[is_missing]):
        flags = " ".join(
            f"--missing {word}" if word.isalpha() else f"--missing {word!r}" for word in words
        )
        raise JaxhpoError(
            f"It is unclear whether {words[0]} in the target {labels.name!r} is a class. Give"
            f" --kind {f'{labels.name}=category'!r} if so, or else {flags}."
        )


def encode_target(
    labels: pd.Series, kind: str, task: str | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `(values, None)` for regression, or else `(class_indices, sorted_classes)`."""
    target, is_numeric = labels.name, kind in ("number", "boolean")
    if kind == "date":
        raise JaxhpoError(f"The target {target!r} holds dates. Name the right one with --target.")
    if labels.nunique() < 2:
        raise JaxhpoError(f"The target {target!r} has a single class or value: {labels[0]}.")
    if task == "regression" and not is_numeric:
        raise JaxhpoError(
            f"Regression, or its metric, needs a numeric target, but {target!r} is not one."
        )
    if is_numeric and not np.abs(labels.to_numpy(np.float64)).max() <= _MAX_TARGET_MAGNITUDE:
        raise JaxhpoError(f"The target {target!r} holds an infinite or too large number.")
    if is_numeric and not has_numeric_classes(labels, task):
        return labels.to_numpy(np.float64), None
    codes, distinct_labels = pd.factorize(labels, sort=True)
    if len(distinct_labels) > min(MAX_CLASSES, len(labels) / 2):
        raise JaxhpoError(
            f"The target {target!r} has {len(distinct_labels)} classes in {len(labels)} rows,"
            " too many to learn. Is it the right column, and is the metric one for classes?"
        )
    classes = np.array(distinct_labels.tolist())
    if is_numeric and not (classes % 1).any():
        classes = classes.astype(bool if kind == "boolean" else int)
    return codes, classes


def restore_integers(classes: np.ndarray, column: Any) -> np.ndarray:
    """Return `classes` as integers if the raw `column` held those, and the reader made them text.

    It does so for codes that a float would round. They stay text if that order is not numeric.
    """
    is_integer = isinstance(column, pd.Series) and column.dtype.kind in "iu"
    if classes.dtype.kind != "U" or not is_integer:
        return classes
    integers = classes.astype(np.uint64 if column.dtype.kind == "u" else np.int64)
    return integers if (integers[:-1] < integers[1:]).all() else classes


def choose_positive_class(
    y: np.ndarray, texts: Sequence[str], positive_label: str | None
) -> int | None:
    """Return the index in `texts` of the positive class, or None unless there are two classes.

    It is `positive_label` if set, else the affirmative of a known pair, else the rarer class in
    `y`.
    """
    if positive_label is not None:
        if len(texts) != 2:
            raise JaxhpoError("--positive is for a target with two classes.")
        if (class_index := spellings.match_spellings([positive_label.strip()], texts)[0]) < 0:
            raise create_unknown_name_error("label", positive_label, texts)
        return int(class_index)
    if len(texts) != 2:
        return None
    class_index = _find_affirmative_index(texts)
    return int(2 * np.count_nonzero(y) <= len(y)) if class_index is None else class_index


def _find_affirmative_index(texts: Sequence[str]) -> int | None:
    keys = [
        re.sub(r"^\+?(-?\d)(?:[.,]0*)?$", r"\1", spellings.normalize_text(text).casefold())
        for text in texts
    ]
    for class_index in (0, 1) if len(keys) == 2 else ():
        negative, positive = keys[1 - class_index], keys[class_index]
        if (negative, positive) in _NEGATIVE_POSITIVE_PAIRS or re.fullmatch(
            rf"no[nt]?[-_ ]?{re.escape(positive)}", negative
        ):
            return class_index
    return None
