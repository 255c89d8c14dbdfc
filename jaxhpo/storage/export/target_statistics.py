"""The lookup tables of `TargetStatistics` as nodes."""

import numpy as np

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo_envs.preprocessing.target_statistics import TargetStatistics


def add_target_statistics(columns: Columns, statistics: TargetStatistics) -> Tensor:
    """Return the concatenated outputs of `statistics.transform`, as float64."""
    values = statistics.categories_ | statistics.integers_
    parts = [columns.encode_categories(statistics.categories_)] if statistics.categories_ else []
    parts += [_encode_integers(columns, *pair) for pair in statistics.integers_.items()]
    codes, names = concatenate(parts), list(values)
    features = []
    for key, pair_codes, table in zip(
        statistics.keys_, statistics.pair_codes_, statistics.tables_, strict=True
    ):
        indices, *second = (codes.select_columns(names.index(name)) for name in key)
        if second:
            indices = _find_indices(indices * (len(values[key[1]]) + 2) + second[0], pair_codes)
        features.append(indices.look_up(table))
    return concatenate(features).astype(np.float64)


def _encode_integers(columns: Columns, name: str, integers: np.ndarray) -> Tensor:
    columns.probe_values[name].append(integers)
    numbers = columns.get_numbers([name])
    return _find_indices(numbers, integers) + numbers.apply("IsNaN").astype(np.int64)


def _find_indices(values: Tensor, keys: np.ndarray) -> Tensor:
    """Return the index in `keys` of each of `values`, or their count if it is absent."""
    return values.map_values(keys, np.arange(len(keys)), len(keys))
