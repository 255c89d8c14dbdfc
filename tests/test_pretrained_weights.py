"""The weights file: its formats, its errors, and the portfolio's use in a search."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from jaxhpo import AutoClassifier, Float, JaxhpoError, Tuner, minimize
from jaxhpo.policies.pretrained import weights as weights_module
from jaxhpo.policies.pretrained.weights import load_shipped_weights, load_weights
from jaxhpo_envs.replay.status import Choice

STORED = Path(__file__).parent / "stored"
FORMAT_1_PATH = STORED / "format2/agent.npz"
FORMAT_2_PATH = STORED / "pretraining/weights_format2.npz"
SPACE = {"x": Float(-5, 5)}


@pytest.mark.parametrize(
    ("path", "version", "models"),
    [(FORMAT_1_PATH, 1, None), (FORMAT_2_PATH, 2, ["xgboost", "mlp", "ridge"])],
)
def test_weights_of_earlier_releases_load(path, version, models):
    weights = load_weights(path)
    with np.load(path) as arrays:
        assert arrays["format_version"] == version
        np.testing.assert_array_equal(weights.network, arrays["network"])
        np.testing.assert_array_equal(weights.priors["svc"][1].last, arrays["svc.last"])
    expected = models or [choice.model for choice in load_shipped_weights().portfolio]
    assert [choice.model for choice in weights.portfolio] == expected


def test_weights_of_format_2_are_saved_with_the_shipped_pruner_and_no_spender(tmp_path):
    load_weights(FORMAT_2_PATH).save(tmp_path / "weights.npz")
    with np.load(FORMAT_2_PATH) as expected, np.load(tmp_path / "weights.npz") as actual:
        assert set(expected) - set(actual) == {"spender"}
        for key in set(expected) - {"spender", "format_version"}:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)
    pruner = load_weights(tmp_path / "weights.npz").pruner
    np.testing.assert_equal(pruner, load_shipped_weights().pruner)


def test_a_pruner_of_the_wrong_shape_is_rejected(tmp_path):
    weights = load_shipped_weights()
    dataclasses.replace(weights, pruner=weights.pruner[:-1]).save(tmp_path / "weights.npz")
    with pytest.raises(JaxhpoError, match="the pruner's layers have shapes"):
        load_weights(tmp_path / "weights.npz")


def test_corrupt_and_newer_weights_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "weights.npz"
    path.write_text("not arrays")
    with pytest.raises(JaxhpoError, match="Cannot read agent weights"):
        Tuner(SPACE, agent=path)
    dataclasses.replace(load_shipped_weights(), network=np.zeros(3)).save(path)
    with pytest.raises(JaxhpoError, match="network weights have shape"):
        minimize(lambda params: params["x"], SPACE, jax.random.key(0), agent=path)
    monkeypatch.setattr(weights_module, "FORMAT_VERSION", 0)
    with pytest.raises(JaxhpoError, match="newer jaxhpo"):
        load_weights(path)


@pytest.mark.slow
def test_search_runs_the_portfolio_before_the_sampler(binary, tmp_path):
    portfolio = [Choice("xgboost", 0, effort) for effort in (1.0, 3.0, 2.0)]
    weights = dataclasses.replace(load_shipped_weights(), portfolio=portfolio)
    weights.save(tmp_path / "weights.npz")
    auto = AutoClassifier(["xgboost"], cv=2, max_trials=4, early_stop=False, n_envs=1)
    auto.set_params(agent=str(tmp_path / "weights.npz"), random_state=0).fit(*binary)
    trials = pd.DataFrame(auto.cv_results_["params"])
    learning_rates = trials["xgboost__learning_rate"]
    assert list(learning_rates[0] / learning_rates[:3]) == pytest.approx([1, 3, 2], rel=0.01)
    assert trials["xgboost__subsample"].nunique() == 2
