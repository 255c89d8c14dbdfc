"""Target statistics: their values, their bounds, and the rows that they must not use."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import GroupKFold, TimeSeriesSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder

from jaxhpo import JaxhpoError, TableEncoder, load_model, load_rows
from jaxhpo.report.code import generate_model_code
from jaxhpo.search.model_specs import attach_model_specs, create_family_model_spec
from jaxhpo.storage.database import Study
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.model_set import ModelSet, join_spaces
from jaxhpo_envs.evaluation.names import check_model_names
from jaxhpo_envs.evaluation.preparation import prepare_fold
from jaxhpo_envs.evaluation.problem import SPLIT
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.preprocessing.category_codes import encode_categories
from jaxhpo_envs.preprocessing.cross_fitting import CrossFitter
from jaxhpo_envs.scoring.routing import Routed
from jaxhpo_envs.spaces import as_space


class InputRecorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.X_, self.y_ = X, y
        return self


def create_id_table(row_count=3000):
    """Return a table whose target depends only on the pair of `shop` and `item`."""
    rng = np.random.default_rng(0)
    shops, items, users = (rng.integers(count, size=row_count) for count in (20, 15, 400))
    X = pd.DataFrame({"shop": shops.astype(str), "item": items, "user": users})
    return X.assign(size=rng.random(row_count)), rng.normal(size=(20, 15))[shops, items]


def encode_to_frame(encoder, features):
    return pd.DataFrame(features, columns=encoder.get_feature_names_out())


def compute_correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("has_times", [False, True])
def test_source_rows_have_the_same_code_another_group_and_an_earlier_time(has_groups, has_times):
    codes, groups, times = np.random.default_rng(0).integers([[3], [40], [25]], size=(3, 200))
    fitter = CrossFitter(200, groups if has_groups else None, times if has_times else None)
    is_source = fitter.sum_by_code(codes, np.eye(200)).astype(bool)
    is_allowed = (codes[:, None] == codes) & ~np.eye(200, dtype=bool)
    is_allowed &= (groups[:, None] != groups) | (not has_groups)
    is_allowed &= (times[:, None] < times) | (not has_times)
    assert not (is_source & ~is_allowed).any()
    assert is_source.sum() > 0.7 * is_allowed.sum()


@pytest.mark.parametrize("statistics", ["high_cardinality", "pairs"])
@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("cv", [GroupKFold(2), TimeSeriesSplit(2)], ids=["groups", "times"])
def test_search_fits_and_refits_do_not_leak(cv, is_routed, statistics):
    # The rows of a customer are adjacent, and share a random target.
    customers = np.repeat(np.arange(1024), 4)
    X = pd.DataFrame({"customer": customers.astype(str)})
    y = np.random.default_rng(0).normal(size=1024)[customers]
    encoder = TableEncoder("codes", "regression", statistics=statistics)
    assert compute_correlation(encoder.fit_transform(X, y)[:, 0], y) > 0.8
    model = Pipeline([("encode", encoder), ("model", InputRecorder())])
    metadata = {"groups": customers} if isinstance(cv, GroupKFold) else {}
    with sklearn.config_context(enable_metadata_routing=is_routed):
        arguments = {"routed": Routed(metadata, metadata, {})} if is_routed else metadata
        problem = make_problem(model, X, y, cv=cv, **arguments)
        fold = prepare_fold(problem, 0, model, Step(1)).fold
    refits = [problem.refit({}, 1)[-1], *([] if is_routed else [problem.refit({SPLIT: 1}, 1)[-1]])]
    for features, target in [(fold.X, fold.y), *((refit.X_, refit.y_) for refit in refits)]:
        assert np.mean(features[:, 0] * target) < 0.005


@pytest.mark.parametrize("encoding", ["codes", "scaled"])
def test_pair_with_an_interaction_is_selected(encoding):
    X, y = create_id_table()
    encoder = TableEncoder(encoding, "regression", statistics="pairs")
    training = encode_to_frame(encoder, encoder.fit_transform(X[:2500], y[:2500]))
    test = encode_to_frame(encoder, encoder.transform(X[2500:]))
    assert [key for key in encoder.statistics_.keys_ if len(key) == 2] == [("shop", "item")]
    assert compute_correlation(training["shop and item: mean target"], y[:2500]) > 0.9
    assert compute_correlation(test["shop and item: mean target"], y[2500:]) > 0.9
    assert abs(compute_correlation(training["user: mean target"], y[:2500])) < 0.08


def test_statistics_of_known_unknown_and_missing_integers():
    X = pd.DataFrame({"id": [*range(40), *range(40), 7, None, None]}, dtype=float)
    y = (X["id"].isna() | (X["id"] == 7)).to_numpy()
    encoder = TableEncoder(statistics="pairs").fit(X, y)
    actual = encoder.transform(pd.DataFrame({"id": [7, 8, 7.5, 99, None]}))
    counts, positive_counts = np.array([3, 2, 0, 0, 2]), np.array([3, 0, 0, 0, 2])
    expected = (positive_counts + 10 * y.mean()) / (counts + 10)
    np.testing.assert_allclose(actual[:, 1:], np.c_[expected, np.log1p(counts)], rtol=1e-6)


@pytest.mark.parametrize("class_count", [1, 2, 10, 50])
def test_added_width_is_bounded(class_count):
    codes = np.random.default_rng(0).integers(50, size=(1000, 60))
    X, y = pd.DataFrame(codes).add_prefix("c"), codes[:, 0] % class_count
    encoder = TableEncoder(statistics="pairs")
    assert 60 < encoder.fit_transform(X, y).shape[1] <= 60 + 96
    assert encoder.transform(X[:1]).shape == (1, len(encoder.get_feature_names_out()))


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_encoder_of_an_earlier_release_gives_the_same_means(class_count):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(300, size=(1500, 2)).astype(str), columns=["a", "b"])
    y = rng.integers(class_count, size=1500) if class_count else rng.normal(size=1500)
    encoder = TableEncoder("codes", "classification" if class_count else "regression").fit(X, y)
    expected_names = encoder.get_feature_names_out()
    categories = vars(encoder).pop("statistics_").categories_

    def encode_codes(frame):
        return np.column_stack([encode_categories(frame[name], categories[name]) for name in frame])

    encoder.crowded_, encoder.means_ = categories, TargetEncoder().fit(encode_codes(X), y)
    for name in ("statistics", "ngrams", "ngrams_"):
        delattr(encoder, name)
    saved = skops.io.dumps(encoder)
    loaded = skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved))
    X.iloc[0] = ["unseen", None]
    expected = encoder.means_.transform(encode_codes(X)).astype(np.float32)
    np.testing.assert_array_equal(loaded.transform(X)[:, :-2], expected)
    np.testing.assert_array_equal(loaded.get_feature_names_out(), expected_names)


def test_models_with_equal_encoder_settings_share_a_prepared_fold():
    X, y = create_id_table(300)
    spaces = {
        "ridge": as_space({"encode__statistics": ["high_cardinality", "pairs"], "alpha": [1.0]}),
        "mlp": as_space({"encode__statistics": ["pairs", "high_cardinality"]}),
        "svc": as_space({"C": [1.0]}),
    }
    specs = {
        name: create_family_model_spec(name, "regression", 0, (), "r2", space)
        for name, space in spaces.items()
    }
    problem = attach_model_specs(make_problem(specs["ridge"].estimator, X, y, cv=2), specs)
    models = ModelSet(problem, join_spaces(spaces))

    def create_spec(name, statistics):
        return models.create_spec({"model": name, f"{name}__encode__statistics": statistics})

    pairs, default = create_spec("ridge", "pairs"), create_spec("ridge", "high_cardinality")
    assert pairs.preprocessing_key == create_spec("mlp", "pairs").preprocessing_key
    assert default.preprocessing_key == create_spec("mlp", "high_cardinality").preprocessing_key
    assert default.preprocessing_key != pairs.preprocessing_key
    assert default.model_key != pairs.model_key
    assert problem.refit(pairs.params, 1)[0].statistics == "pairs"


@pytest.mark.slow
@pytest.mark.parametrize(("option", "keyword"), [("--group", "groups"), ("--time", "times")])
def test_report_code_with_row_metadata_rebuilds_the_model_of_a_run(
    jaxhpo, tmp_path, option, keyword
):
    X, y = create_id_table(600)
    visits = X["user"] // 4
    notes = [f"row {index} has {item} items" for index, item in enumerate(X["item"])]
    frame = X.assign(visit=visits, note=notes, y=y > 0)
    frame.to_csv(tmp_path / "table.csv", index=False)
    options = "--model", "logistic_regression", "--max-trials", 1, "--cv", "holdout", "--workers", 1
    directory = tmp_path / "study"
    (tmp_path / "space.toml").write_text('encode__statistics = "pairs"\nmax_iter = 50')
    options += "--space", tmp_path / "space.toml", "--out", directory, option, "visit"
    assert jaxhpo("run", tmp_path / "table.csv", *options).exit_code == 0
    with Study.open(directory) as study:
        members = [member["params"] for member in study.get_metadata("result")["members"]]
        exec(generate_model_code(study, members), namespace := {})
    rows, labels, _ = load_rows(directory)
    expected = load_model(directory).estimator.predict_proba(rows)
    model = namespace["model"]
    assert not np.allclose(model.fit(rows, labels).predict_proba(rows), expected, atol=1e-3)
    model.fit(rows, labels, **{f"encode__{keyword}": visits[rows.index]})
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-4)


def test_invalid_settings_are_named():
    X, y = create_id_table(50)
    with pytest.raises(JaxhpoError, match=r"statistics.*'pair'"):
        TableEncoder(statistics="pair").fit(X, y)
    with pytest.raises(JaxhpoError, match=r"TableEncoder.*'statistic'"):
        check_model_names(InputRecorder(), as_space({"encode__statistic": ["pairs"]}))
