import numpy as np
import pandas as pd
import pytest

from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.splits import make_holdout_split, make_splits, make_stratified_order


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_disjoint_and_keep_groups_together(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 400, 1000)
    strata = rng.choice(3, 400, p=[0.7, 0.25, 0.05])[groups]
    folds = make_splits(4, strata, groups, seed)
    assert sorted(np.concatenate([valid for _, valid in folds])) == list(range(1000))
    for train, valid in [*folds, make_holdout_split(strata, groups, 0.25, seed)]:
        assert not set(groups[train]) & set(groups[valid])
        assert np.abs(np.bincount(strata[valid]) - np.bincount(strata) / 4).max() < 10


def test_singleton_class_is_always_in_the_training_rows():
    strata = np.repeat([0, 1, 2], [50, 1, 50])
    assert all(50 in train for train, _ in make_splits(5, strata, np.arange(101), 0))
    assert set(strata[make_stratified_order(strata)[:3]]) == {0, 1, 2}


def test_auto_takes_more_folds_on_smaller_tables():
    counts = [
        len(make_splits("auto", np.arange(row_count) % 2, np.arange(row_count), 0))
        for row_count in (100, 1000, 5000, 20_000)
    ]
    assert counts == [10, 5, 3, 1]


def test_encoding_is_learned_from_the_training_rows_alone():
    train = pd.DataFrame({"x": [1.0, 3.0, np.nan], "c": ["b", "b", "a"], "empty": np.nan})
    new = pd.DataFrame({"x": [102.0, np.nan, 2.0], "c": ["unseen", None, "a"], "empty": 1.0})
    codes = TableEncoder("codes").fit(train).transform(new)
    np.testing.assert_array_equal(codes, [[102, 2], [np.nan, 3], [2, 1]])
    scaled = TableEncoder("scaled").fit(train).transform(new)
    assert scaled.tolist() == [[100, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 1], [0, 0, 0, 1, 0, 0]]


def test_target_encoding_is_cross_fitted():
    rng = np.random.default_rng(0)
    frame, y = (
        pd.DataFrame({"c": rng.integers(0, 1500, 3000).astype(str)}),
        rng.integers(0, 2, 3000),
    )
    encoder = TableEncoder("codes")
    assert abs(np.corrcoef(encoder.fit_transform(frame, y)[:, 0], y)[0, 1]) < 0.08
    assert np.corrcoef(encoder.transform(frame)[:, 0], y)[0, 1] > 0.5


def test_date_is_encoded_as_trend_and_calendar_features():
    frame = pd.DataFrame({"day": pd.to_datetime(["2000-02-03 06:00", None])})
    encoded = TableEncoder().fit_transform(frame)
    assert encoded[0].tolist() == [33.25, 34, 3, 3, 6]
    assert np.isnan(encoded[1]).all()


def test_code_without_leading_zeros_matches_its_category():
    encoder = TableEncoder().fit(pd.DataFrame({"zip": ["01234", "01234", "A1", "5.0"]}))
    new = pd.DataFrame({"zip": ["1234", "5", "9", "B"]})
    assert encoder.transform(new).ravel().tolist() == [0, 1, 3, 3]
