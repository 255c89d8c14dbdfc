"""The batched trainer against XGBoost itself, on the CPU."""

import functools
import json

import jax
import numpy as np
import pandas as pd
import pytest
import xgboost
from threadpoolctl import threadpool_limits

from jaxhpo_envs.boosting import BatchedTrainer, build_table, growth, is_supported
from jaxhpo_envs.boosting.objectives import OBJECTIVES
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.wide import load_wide_space

ROW_COUNT, VALID_COUNT, CHUNK_ROUNDS = 600, 120, 3
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bynode": 0.5}


@functools.cache
def generate_data(objective):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "dense": rng.normal(size=ROW_COUNT),
            "incomplete": rng.normal(size=ROW_COUNT),
            "sparse": rng.exponential(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.3),
            "count": rng.binomial(6, 0.5, ROW_COUNT),
            "city": pd.Categorical(rng.choice(["Bern", "Genève", "Chur", None], ROW_COUNT)),
            "grade": pd.Categorical(rng.choice(list("abcde"), ROW_COUNT)),
            "constant": 1.0,
            "empty": np.nan,
        }
    )
    X.loc[rng.random(ROW_COUNT) < 0.2, "incomplete"] = np.nan
    signal = X["dense"] + X["incomplete"].fillna(-1) + X["sparse"] - 0.4 * (X["count"] - 3)
    signal += np.array([1, -1, 0, 1.5])[X["city"].cat.codes] + X["grade"].cat.codes % 2
    signal = signal.to_numpy() + rng.normal(size=ROW_COUNT)
    targets = {
        "binary:logistic": signal > 1,
        "multi:softprob": np.digitize(signal, [0, 2]),
        "count:poisson": rng.poisson(np.exp(signal / 3)),
    }
    return X, targets.get(objective, signal).astype(np.float32)


def create_table(objective, weights=None):
    """The first `VALID_COUNT` rows are for validation. Fits return the margins of all rows."""
    X, y = generate_data(objective)
    return build_table(X[VALID_COUNT:], y[VALID_COUNT:], weights, [X], objective)


def create_trainer(objective, weights=None):
    """Compiles once per objective. The logistic one is deep enough for a second stage."""
    max_depth = 6 if objective == "binary:logistic" else 3
    return BatchedTrainer(create_table(objective, weights), 4, CHUNK_ROUNDS, max_depth)


@pytest.fixture(scope="module", autouse=True)
def use_one_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    """The second stage then splits a block of four fits, as it does on a large table."""
    monkeypatch.setattr(growth, "_BLOCK_CELLS", 250_000)


def draw_params(rng, max_depth):
    space = load_wide_space(get_family("xgboost"), True)
    params = space.decode(rng.random(space.n_dims))
    return params | dict.fromkeys(SAMPLING) | {"max_depth": max_depth}


def train_xgboost(objective, params, weights, round_count):
    X, y = (rows[VALID_COUNT:] for rows in generate_data(objective))
    options = {"max_bin": params["max_bin"], "enable_categorical": True}
    matrix = xgboost.QuantileDMatrix(X, y, weight=weights, **options)
    class_count = {"num_class": 3} if objective == "multi:softprob" else {}
    return xgboost.train({"objective": objective} | class_count | params, matrix, round_count)


def run_fits(trainer, fits, chunk_count):
    """Return the model of each of `fits`, with its margins [rounds, rows, outputs]."""
    batches = [trainer.advance_fits(fits) for _ in range(chunk_count)]
    return [
        (
            trainer.export_model(fit, list(map(fit.copy_trees, chunks))),
            np.concatenate([chunk.margins for chunk in chunks]).mT[:, :ROW_COUNT],
        )
        for fit, *chunks in zip(fits, *batches, strict=True)
    ]


def predict_margins(booster, X):
    return booster.inplace_predict(X, predict_type="margin").reshape(len(X), -1)


def read_trees(booster):
    return json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_trees_and_predictions_match_xgboost(objective, seed):
    rng, (X, _) = np.random.default_rng(seed), generate_data(objective)
    weights = np.float32(rng.uniform(0.3, 3, ROW_COUNT - VALID_COUNT)) if seed else None
    trainer = create_trainer(objective, weights)
    depths = [2, 6, 5, 5, 3] if objective == "binary:logistic" else [3, 1, 3]
    draws = [draw_params(rng, depth) for depth in depths]
    results = run_fits(trainer, [trainer.start_fit(params, seed) for params in draws], 2)

    for params, (model, margins) in zip(draws, results, strict=True):
        expected = train_xgboost(objective, params, weights, 2 * CHUNK_ROUNDS)
        tree_pairs = zip(read_trees(model), read_trees(expected), strict=True)
        for actual_tree, expected_tree in tree_pairs:
            for name in ("left_children", "parents", "split_indices", "default_left", "categories"):
                assert actual_tree[name] == expected_tree[name], name
            for name in ("sum_hessian", "loss_changes", "base_weights"):
                np.testing.assert_allclose(actual_tree[name], expected_tree[name], 1e-3, 1e-3)
        for index, actual in enumerate(margins):
            np.testing.assert_allclose(actual, predict_margins(expected[: index + 1], X), atol=2e-5)
        np.testing.assert_allclose(predict_margins(model, X), margins[-1], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob"])
def test_a_fit_is_independent_of_its_batch_and_compiles_nothing(objective, compilations):
    rng, trainer = np.random.default_rng(0), create_trainer(objective)
    params = draw_params(rng, 3) | SAMPLING

    def compute_margins(seed, other_fits):
        return run_fits(trainer, [*other_fits, trainer.start_fit(params, seed)], 2)[-1][1]

    expected = compute_margins(5, [])
    compilations.clear()
    depths = [6, 5, 6, 4] if objective == "binary:logistic" else [1, 3, 2]
    other_fits = [trainer.start_fit(draw_params(rng, depth), 0) for depth in depths]
    trainer.advance_fits(other_fits)
    np.testing.assert_array_equal(compute_margins(5, other_fits), expected)
    np.testing.assert_array_equal(compute_margins(5, other_fits[1:]), expected)
    assert not np.array_equal(compute_margins(6, other_fits[1:]), expected)
    assert compilations == []


def test_sampling_keeps_xgboosts_numbers_of_rows_and_columns():
    trainer, params = create_trainer("reg:squarederror"), {"max_depth": 3, "learning_rate": 0.0}
    samplings = [{"subsample": 0.5}, {"colsample_bytree": 0.45}, {"colsample_bynode": 0.01}]
    fits = [trainer.start_fit(params | sampling, 0) for sampling in samplings]
    by_row, by_tree, by_node = (read_trees(model) for model, _ in run_fits(trainer, fits, 16))

    def count_features(tree):
        return len(set(np.array(tree["split_indices"])[np.array(tree["left_children"]) > 0]))

    row_counts = [tree["sum_hessian"][0] for tree in by_row]
    assert np.mean(row_counts) == pytest.approx((ROW_COUNT - VALID_COUNT) / 2, rel=0.03)
    assert len(set(row_counts)) > 10
    assert max(map(count_features, by_tree)) == int(0.45 * 8)
    assert max(map(count_features, by_node)) > 3
    assert {tree["split_indices"][0] for tree in by_node} == set(range(6))


def test_an_exported_model_recodes_categories_and_computes_shap_values():
    rng, objective = np.random.default_rng(0), "multi:softprob"
    (X, _), trainer = generate_data(objective), create_trainer(objective)
    ((model, margins),) = run_fits(
        trainer, [trainer.start_fit(draw_params(rng, 3) | SAMPLING, 7)], 1
    )

    recoded = X.assign(grade=X["grade"].cat.reorder_categories(list("edcba")))
    np.testing.assert_allclose(predict_margins(model, recoded), margins[-1], atol=1e-5)
    contributions = model.predict(xgboost.DMatrix(X), pred_contribs=True)
    np.testing.assert_allclose(contributions.sum(-1), margins[-1], atol=1e-5)


def test_tables_of_similar_size_share_their_shapes():
    def get_shapes(row_count):
        X = np.random.default_rng(row_count).normal(size=(row_count, 3))
        table = build_table(X, X[:, 0], None, [X[: row_count // 50]], "reg:squarederror")
        return jax.tree.map(np.shape, table.device)

    assert get_shapes(1050) == get_shapes(1150) != get_shapes(2000)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"gamma": 1.0}, "gamma=1.0 is not implemented"),
        ({"max_cat_to_onehot": 4}, "max_cat_to_onehot=4 is not implemented"),
        ({"max_depth": 0}, "max_depth=0"),
        ({"max_depth": 13}, "max_depth=13"),
        ({"max_depth": 2.5}, "max_depth=2.5"),
        ({"subsample": float("nan")}, "subsample=nan"),
        ({"max_bin": 64}, "max_bin=64"),
    ],
)
def test_unsupported_params_are_rejected(params, message):
    table = create_table("binary:logistic")
    assert is_supported(table, {"max_depth": 12, "gamma": None})
    assert not is_supported(table, params)
    with pytest.raises(JaxhpoError, match=message):
        BatchedTrainer(table).start_fit(params, 0)
