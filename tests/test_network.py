"""The neural network's estimators, and the `mlp` and `ridge` families."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from jaxhpo import SearchCV
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import get_estimator_family, get_family, mlp
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.families.stages import Cache, Fold, Request
from jaxhpo_envs.network import NetworkClassifier, NetworkRegressor, program, rows, training
from jaxhpo_envs.network.layers import initialize_parameters, run_layers
from jaxhpo_envs.pools import Cancelled, Control

# One size throughout, as each other would be compiled.
SMALL = {"width": 16, "depth": 2, "learning_rate": 0.03, "random_state": 0}
X = np.random.default_rng(0).normal(size=(600, 4))
PRODUCT = X[:, 0] * X[:, 1]


def make_request(y, control, weights=None):
    return Request(Fold(0, X, y, weights, [X[:50]], 0), (), 0, False, Cache(1), control, 0)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [NetworkClassifier, NetworkRegressor])
def test_scikit_learn_estimator_checks_pass(estimator_class):
    check_estimator(estimator_class(**SMALL | {"depth": 1}), on_skip=None)


def test_learns_interaction_with_string_labels_and_outliers():
    labels, X_outliers = np.where(PRODUCT > 0, "same", "opposite"), 1e9 + X * [1, 1e4, 1, 1]
    X_outliers[:3, 0] = 1e30
    model = NetworkClassifier(**SMALL).fit(X_outliers[:400], labels[:400])
    assert model.score(X_outliers[400:], labels[400:]) > 0.9


@pytest.mark.slow
def test_fit_depends_on_seed_and_not_row_order():
    def fit_and_predict(seed, order):
        model = NetworkRegressor(**SMALL | {"random_state": seed})
        return model.fit(X[order], PRODUCT[order]).predict(X)

    forward = np.arange(len(X))
    np.testing.assert_array_equal(fit_and_predict(0, forward), fit_and_predict(0, forward[::-1]))
    assert not np.allclose(fit_and_predict(0, forward), fit_and_predict(1, forward))


def test_merged_scales_in_jax_match_scaled_inputs_in_numpy():
    rng = np.random.default_rng(0)
    params = initialize_parameters([4, 16, 16, 3], 4, np.zeros(3), rng)
    params = params._replace(input_scales=rng.standard_normal(4, np.float32))
    expected = run_layers(params.layers, X * (1 + 4 * params.input_scales))
    actual = program.jax.jit(run_layers)(params.merge_scales(), X)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_float32_table_gives_the_same_model_as_its_float64_copy():
    table = np.float32(X * [1, 1e30, 1e-30, 1] + [1e4, 0, 0, 0])
    predictions = [
        NetworkRegressor(**SMALL, bins=3).fit(values, PRODUCT).predict(values)
        for values in (table, table.astype(np.float64))
    ]
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize("levels", [(0.0, 1.0), (-1.0, 1.0), (0.5, 2.0, 2.0**900), (0.1, 0.2)])
def test_deduplication_merges_exactly_the_equal_rows(levels):
    rng = np.random.default_rng(0)
    table, y = rng.choice(levels, (20_000, 14)), rng.integers(2, size=20_000)
    row_indices, weights = rows.deduplicate_rows(table, y, np.ones(len(y)))
    _, expected_indices, counts = np.unique(
        np.column_stack([table, y]), axis=0, return_index=True, return_counts=True
    )
    assert dict(zip(row_indices, weights, strict=True)) == dict(
        zip(expected_indices, counts, strict=True)
    )


@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_predictions_are_invariant_to_target_unit(unit, offset):
    expected = NetworkRegressor(**SMALL).fit(X, PRODUCT).predict(X)
    actual = NetworkRegressor(**SMALL).fit(X, PRODUCT * unit + offset).predict(X)
    np.testing.assert_allclose((actual - offset) / unit, expected, atol=1e-3)


def test_predictions_stay_in_target_range_and_ignore_constant_columns():
    y, constant = X[:, 0].clip(-1, 1), X * [1, 1, 1, 0]
    model = NetworkRegressor(**SMALL).fit(constant, y)
    extreme_predictions = model.predict(X * 1e300)
    assert (extreme_predictions.min(), extreme_predictions.max()) == (-1, 1)
    np.testing.assert_array_equal(model.predict(X), model.predict(constant))
    assert set(clone(model).fit(X, np.full(len(X), 7.5)).predict(X)) == {7.5}


@pytest.mark.parametrize(
    ("loss", "expected"), [("squared_error", 4.0), ("absolute_error", 1.0), ("poisson", 4.0)]
)
def test_each_loss_converges_to_its_weighted_minimizer(loss, expected):
    groups, y, weights = [[0], [0], [1], [1]], [1, 13, 20, 20], [3, 1, 2, 2]
    model = NetworkRegressor(**SMALL, loss=loss, epochs=1000, dropout=0, weight_decay=0)
    actual = model.fit(groups, y, weights).predict([[0], [1]])
    np.testing.assert_allclose(actual, [expected, 20], atol=0.3)


def test_label_smoothing_preserves_class_priors():
    model = NetworkClassifier(**SMALL, label_smoothing=0.3).fit([[0], [0]], [0, 1], [99, 1])
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.01, abs=0.005)


def test_rows_are_sampled_in_proportion_to_weight():
    row_indices = next(
        rows.sample_row_indices(np.array([0.5, 0.5, 1, 2]), 400, np.random.default_rng(0))
    )
    counts = np.bincount(row_indices)
    assert (counts[0] + counts[1], counts[2], counts[3]) == (100, 100, 200)


def test_step_count_follows_time_exponent():
    assert training.count_steps(64, 1000) == 500
    assert training.count_steps(64, 16_000) == 500 * 16 ** get_family("mlp").time_exponent


def test_folds_and_rates_share_one_program(compilations):
    NetworkRegressor(**SMALL).fit(X, PRODUCT)
    compilations.clear()
    overrides = {"epochs": 3, "learning_rate": 0.001, "weight_decay": 0, "dropout": 0.3}
    NetworkRegressor(**SMALL | overrides).fit(X[:77, :3], PRODUCT[:77], np.arange(77))
    assert compilations == []


@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (NetworkClassifier(**SMALL), np.where(PRODUCT > 0, "a", "b"), "predict_proba"),
        (NetworkRegressor(**SMALL), PRODUCT, "predict"),
    ],
)
def test_final_stage_equals_plain_fit(model, y, method):
    weights = np.arange(len(X)) % 3
    *_, stage = get_estimator_family(model).stages(
        clone(model), make_request(y, Control(), weights)
    )
    expected = getattr(clone(model).fit(X, y, weights), method)(X[:50])
    for stage_model in (stage.models[0], stage.build()[0]):
        np.testing.assert_array_equal(getattr(stage_model, method)(X[:50]), expected)


def test_stage_seconds_exclude_compilation(monkeypatch):
    chunks = []
    monkeypatch.setattr(program.Trainer, "run_chunk", lambda _, chunk: chunks.append(chunk.n_steps))
    monkeypatch.setattr(mlp, "time", SimpleNamespace(perf_counter=lambda: len(chunks)))
    model = NetworkRegressor(**SMALL)
    *_, stage = get_estimator_family(model).stages(model, make_request(PRODUCT, Control()))
    assert (chunks, stage.seconds) == ([0, 64, 64, 32], 3)


def test_cancelled_fit_ends_after_current_chunk(monkeypatch):
    control, chunks = Control(), []
    model = NetworkRegressor(**SMALL).fit(X, PRODUCT).set_params(epochs=1e9)
    monkeypatch.setattr(program.Trainer, "run_chunk", lambda *_: chunks.append(control.cancel()))
    with pytest.raises(Cancelled):
        next(get_estimator_family(model).stages(model, make_request(PRODUCT, control)))
    assert len(chunks) == 1
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.slow
def test_only_fit_imports_jax_and_jax_config_is_isolated(script, tmp_path):
    model = NetworkClassifier(**SMALL).fit(X, PRODUCT > 0)
    (tmp_path / "model").write_bytes(pickle.dumps((model, X, PRODUCT > 0)))
    stdout = script(f"""
        import os, pathlib, pickle, sys

        model, X, y = pickle.loads(pathlib.Path({str(tmp_path / "model")!r}).read_bytes())
        expected = model.predict_proba(X)
        print("jax" in sys.modules)

        # As in a worker.
        os.environ["PJRT_NPROC"] = "1"
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_disable_jit", True)
        jax.config.update("jax_numpy_dtype_promotion", "strict")
        jax.config.update("jax_numpy_rank_promotion", "raise")
        jax.config.update("jax_transfer_guard", "disallow")
        before = dict(jax.config.values), dict(os.environ)
        print((model.fit(X, y).predict_proba(X) == expected).all())
        print(before == (dict(jax.config.values), dict(os.environ)))
    """)
    assert stdout.split() == ["False", "True", "True"]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"epochs": 0}, "epochs must be a number above 0"),
        ({"dropout": 1}, "dropout must be a number of at least 0 and below 1"),
        ({"learning_rate": "high"}, "learning_rate must be a number"),
        ({"width": 2.5}, "width must be a whole number"),
        ({"loss": "squared"}, "Did you mean 'squared_error'"),
        ({"loss": "poisson"}, "targets of 0 or more"),
        ({"device": "tpu"}, "Unknown device"),
        ({"learning_rate": 1e20}, "diverged"),
    ],
)
def test_invalid_hyperparameters_raise_specific_errors(params, message):
    with pytest.raises(JaxhpoError, match=message):
        NetworkRegressor(**SMALL | params).fit(X, PRODUCT)


def test_gpu_settings_select_the_jax_device(monkeypatch):
    def local_devices(backend):
        raise RuntimeError(backend)

    family = get_family("mlp")
    model = NetworkRegressor(**SMALL, **family.get_gpu_params())
    assert (family.get_gpu_index(model), family.get_gpu_index(NetworkRegressor())) == (0, None)
    monkeypatch.setattr(program.jax, "local_devices", local_devices)
    with pytest.raises(JaxhpoError, match="JAX finds no GPU"):
        model.fit(X, PRODUCT)


@pytest.mark.slow
def test_ridge_fits_small_targets_and_rejects_classification():
    family, frame = get_family("ridge"), pd.DataFrame(X).add_prefix("x")
    y = 1e-9 * (X[:, 0] - 2 * X[:, 1])
    search = SearchCV(build_pipeline(family, "regression", 0), cv=2, max_trials=2, random_state=0)
    assert search.fit(frame, y).score(frame, y) > 0.999
    with pytest.raises(JaxhpoError, match="ridge cannot do classification"):
        family.create_estimator("classification", 0)


def test_bins_improve_fit_of_narrow_step():
    y = (np.abs(X[:, 0] - 0.3) < 0.25) + 0.0
    scores = [
        NetworkRegressor(**SMALL, bins=bins, epochs=10)
        .fit(X[:400], y[:400])
        .score(X[400:], y[400:])
        for bins in (1, 12)
    ]
    assert scores[1] > max(scores[0] + 0.2, 0.6)


def test_ramps_rise_through_each_bin_and_skip_indicators():
    values = np.column_stack([np.arange(5.0), [0, 1, 0, 1, 0]])
    ramps = rows.compute_quantile_ramps(values, 2)
    inputs = rows.append_ramps(np.array([[-9.0, 0], [1, 0], [3, 1], [9, 1]]), ramps)
    np.testing.assert_allclose(inputs[:, 2:] / ramps[3] + 0.5, [[0, 0], [0.5, 0], [1, 0.5], [1, 1]])
