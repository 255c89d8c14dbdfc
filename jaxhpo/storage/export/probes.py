"""Synthetic rows that exercise an exported graph: thresholds, unseen and missing values."""

import string

import numpy as np

from jaxhpo.storage.export.columns import UNSEEN_CATEGORY, Columns
from jaxhpo.storage.export.dates import DAY_SECONDS

_ROW_COUNT, _MISSING_FRACTION = 2000, 0.05
_YEAR_SECONDS = 365.25 * DAY_SECONDS
_MAX_WORD_LENGTH, _MAX_WORDS, _VOCABULARY_SIZE = 8, 20, 2000
_CHARACTERS = [*string.ascii_letters, *"019_'.-\u00e9\u00c9\u00df\u0130\u0416\u03a3\u4e2d"]


def create_probe_inputs(columns: Columns) -> dict[str, np.ndarray]:
    """Return a vector for each input of `columns`. The first row has only missing values."""
    rng, inputs = np.random.default_rng(0), {}
    missing: list
    for name, kind in columns.schema.kinds.items():
        if kind == "category":
            values, missing = _sample_categories(columns, name, rng), ["", UNSEEN_CATEGORY + "."]
        elif kind == "text":
            values, missing = _sample_texts(rng), ["", " ", *columns.schema.missing]
        else:
            values, missing = (
                _sample_numbers(columns, name, rng),
                [np.nan, *columns.list_sentinels(name)],
            )
        is_missing = rng.random(_ROW_COUNT) < _MISSING_FRACTION
        values[is_missing] = rng.choice(missing, is_missing.sum()).tolist()
        values[0] = missing[0]
        inputs[name] = values
    return inputs


def _sample_categories(columns: Columns, name: str, rng: np.random.Generator) -> np.ndarray:
    """Sample the recognized spellings, and in most rows the training categories."""
    spellings = np.array(columns.spellings[name], object)
    categories = np.array(columns.schema.forms[name].categories or spellings, object)
    samples = [rng.choice(values, _ROW_COUNT) for values in (categories, spellings)]
    return np.where(rng.random(_ROW_COUNT) < 0.8, *samples)


def _sample_texts(rng: np.random.Generator) -> np.ndarray:
    def join_samples(parts: np.ndarray, indices: np.ndarray, separator: str) -> np.ndarray:
        lengths = rng.integers(1, indices.shape[1], len(indices))
        rows = zip(parts[indices].tolist(), lengths, strict=True)
        return np.array([separator.join(row[:length]) for row, length in rows], object)

    indices = rng.integers(len(_CHARACTERS), size=(_VOCABULARY_SIZE, _MAX_WORD_LENGTH))
    words = join_samples(np.array(_CHARACTERS), indices, "")
    return join_samples(words, rng.zipf(1.2, (_ROW_COUNT, _MAX_WORDS)) % len(words), " ")


def _sample_numbers(columns: Columns, name: str, rng: np.random.Generator) -> np.ndarray:
    """Sample the training range, and in most rows the values next to the trees' thresholds."""
    kind, sizes = columns.schema.kinds[name], columns.schema.forms[name].sizes
    if kind == "boolean":
        return rng.integers(2, size=_ROW_COUNT).astype(float)
    if kind == "date":
        first_year, _, last_year = sizes or (2000, 2015, 2030)
        values = (rng.uniform(first_year, last_year + 1, _ROW_COUNT) - 1970) * _YEAR_SECONDS
    else:
        values = np.interp(rng.beta(4, 4, _ROW_COUNT), [0, 0.9, 1], sizes or (-1, 0, 1))
    if len(splits := np.concatenate([[], *columns.probe_values[name]])):
        values = np.where(rng.random(_ROW_COUNT) < 0.8, rng.choice(splits, _ROW_COUNT), values)
    return np.where((kind == "date") | (rng.random(_ROW_COUNT) < 0.2), values.round(), values)
