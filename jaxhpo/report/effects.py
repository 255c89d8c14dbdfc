"""The effect of each hyperparameter on the scores of a study's trials."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxhpo_envs.families import FAMILY_NAMES, get_family

_MIN_TRIALS, _MAX_TRIALS, _MIN_ACTIVE_TRIALS = 8, 2000, 4


def select_varied_params(
    trials: pd.DataFrame, early_stopped_numbers: Collection[int]
) -> pd.DataFrame:
    """Return a numeric or text column for each hyperparameter that varies in `trials`.

    NaN marks an inactive hyperparameter. An iteration count is omitted if early stopping set it, as
    in the trials of `early_stopped_numbers`.
    """
    iteration_params = {get_family(name).size_param for name in FAMILY_NAMES}
    columns, is_early_stopped = {}, trials["number"].isin(early_stopped_numbers)
    for name, column in trials.filter(regex="^param_").items():
        is_active = column.map(lambda value: value is None or value == value).astype(bool)
        is_iteration_param = name.removeprefix("param_").rpartition("__")[2] in iteration_params
        if is_iteration_param and (is_active & is_early_stopped).any():
            continue
        numbers = column[is_active].infer_objects()
        column = numbers if numbers.dtype.kind in "iuf" else column[is_active].map(str)
        if column.nunique() > 1 and len(column) >= min(_MIN_ACTIVE_TRIALS, len(trials)):
            columns[name.removeprefix("param_")] = column
    return pd.DataFrame(columns, trials.index)


def compute_param_importances(values: pd.DataFrame, rewards: pd.Series) -> pd.Series:
    """Return the fraction of the explained variance in the ranks of `rewards`, by column.

    Extra trees are fitted to `values`. The result is empty for fewer than `_MIN_TRIALS` rows.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    if len(values) < _MIN_TRIALS or values.empty:
        return pd.Series(dtype=float)
    ranks = rewards.rank()
    # Categories are encoded by their mean rank, which is the optimal order for a tree's splits.
    numbers = values.apply(
        lambda column: (
            column if column.dtype.kind in "iuf" else ranks.groupby(column).transform("mean")
        )
    )
    rows = np.random.default_rng(0).permutation(len(values))[:_MAX_TRIALS]
    trees = ExtraTreesRegressor(100, min_samples_leaf=2, random_state=0)
    trees.fit(numbers.rank().to_numpy(float)[rows], ranks.to_numpy()[rows])
    return pd.Series(trees.feature_importances_, values.columns).sort_values(ascending=False)
