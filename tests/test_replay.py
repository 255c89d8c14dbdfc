"""`ReplayEnv`, and the portfolio that `train` learns from recordings."""

import dataclasses
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.optimize import nnls

from jaxhpo import JaxhpoError
from jaxhpo.policies.pretrained.weights import load_shipped_weights, load_weights
from jaxhpo.pretraining.portfolio import learn_portfolio
from jaxhpo_envs import ReplayEnv
from jaxhpo_envs.replay.blend import LOSS_FLOOR
from jaxhpo_envs.replay.recordings import Recording, load_recordings
from jaxhpo_envs.replay.status import Choice

STORED_RECORDINGS = Path(__file__).parent / "stored/pretraining/recordings"
FIT_SECONDS = np.float32([1, 2, 0.2, 6])


def create_recording(seed):
    """Ranks 0 and 1 have correlated errors, 2 has independent ones, and 3 has thrice 0's."""
    rng = np.random.default_rng(seed)
    y, errors = rng.normal(size=(2, 500)), 0.3 * rng.normal(size=(4, 2, 500))
    errors[1], errors[3] = errors[0] + errors[1] / 10, 3 * errors[0]
    valid, test = (y + errors).swapaxes(0, 1)[..., None]
    fold_seconds = np.repeat(FIT_SECONDS[:, None], 2, axis=1)
    trial_fields = np.arange(4), np.ones(4), np.array(["{}"] * 4), fold_seconds, FIT_SECONDS
    return Recording(*trial_fields, valid, test, *y, np.array([500, 3, 0]))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    for seed in range(8):
        create_recording(seed).save(directory / f"table{seed}" / "ridge.npz")
    return directory


@pytest.mark.slow
def test_step_advances_the_clock_and_rewards_the_decrease_in_test_loss(directory):
    env, params = ReplayEnv.load(directory)
    params = params.replace(start_seconds=1.0, loading_seconds=0.0, finalization_seconds=0.0)
    step = jax.jit(env.step_env)

    def run_episode(budget, actions):
        state = env.begin(params, 0, budget, np.float32(1), 0.5)
        total_reward, times = 0.0, []
        for action in actions:
            status, state, reward, is_done, _ = step(jax.random.key(0), state, action, params)
            total_reward += reward
            times.append(round(float(status.now), 3))
        assert is_done
        return times, float(total_reward), status

    times, total_reward, status = run_episode(100.0, [0, 1, 2, 0, 0])
    assert times == [1, 1, 2, 4, 4.2]
    recording = create_recording(0)
    valid, test = (outputs[:3, :, 0].T for outputs in (recording.valid, recording.test))
    # The appended row constrains the weights to sum to 1.
    weights = nnls(np.vstack([valid, [1e3] * 3]), [*recording.valid_y, 1e3])[0]
    ratio = np.sqrt(np.mean((test @ weights - recording.test_y) ** 2)) / recording.valid_y.std()
    gain = math.log((1 + LOSS_FLOOR) / (ratio + LOSS_FLOOR))
    assert total_reward == pytest.approx(gain - 0.5 * 3.2 / 100, abs=0.003)
    assert status.weight[2] == pytest.approx(weights[2], abs=0.02)

    times, _, status = run_episode(3.0, [0, 1, 2, 3])
    assert (times[-1], np.isfinite(status.ended_at).tolist()) == (3, [True, False, False, False])
    times, _, status = run_episode(100.0, [0, 4, 1])
    assert (times[-1], status.is_started.sum()) == (2, 1)


@pytest.mark.slow
def test_reset_and_step_work_under_vmap(directory):
    env, params = ReplayEnv.load(directory, n_workers=3)
    keys = jax.random.split(jax.random.key(0), 8)
    status, state = jax.vmap(env.reset, (0, None))(keys, params)
    assert len(set(state.table.tolist())) > 2 and len(set(status.budget.tolist())) == 8
    actions = np.arange(8) % env.action_space(params).n
    status, _, _, terminated, *_ = jax.vmap(env.step, (0, 0, 0, None))(keys, state, actions, params)
    assert terminated.tolist() == (actions == 4).tolist()
    np.testing.assert_array_equal(status.is_started, np.eye(5)[actions, :4])


@pytest.mark.slow
def test_train_orders_choices_by_gain_per_second_and_retains_the_base(directory, jaxhpo, tmp_path):
    base = dataclasses.replace(load_shipped_weights(), network=load_shipped_weights().network + 1)
    base_path, output_path = tmp_path / "base.npz", tmp_path / "output.npz"
    base.save(base_path)
    result = jaxhpo("train", directory, "--base", base_path, "--out", output_path)
    assert result.exit_code == 0, result.stderr
    assert "Ordered 4 choices on 8 tables." in result.stderr
    weights = load_weights(output_path)
    assert weights.portfolio == [Choice("ridge", rank, 1.0) for rank in (0, 2, 1, 3)]
    np.testing.assert_array_equal(weights.network, base.network)
    assert weights.priors.keys() == base.priors.keys()


def test_recordings_of_format_1_load():
    env, params = ReplayEnv.load(STORED_RECORDINGS)
    assert [choice.model for choice in env.choices] == ["logistic_regression"] * 2 + ["svc"] * 5
    assert np.isfinite(params.tables.expected_seconds).all()


@pytest.mark.slow
def test_portfolio_of_stored_recordings_matches_the_earlier_release():
    portfolio = learn_portfolio(load_recordings(STORED_RECORDINGS))
    assert [choice.rank for choice in portfolio] == [0, 1, 3, 4, 2, 1, 0]
    assert portfolio[0].model == portfolio[5].model == "logistic_regression"


def test_missing_and_corrupt_recordings_are_rejected(tmp_path):
    with pytest.raises(JaxhpoError, match="has no recordings"):
        ReplayEnv.load(tmp_path)
    (tmp_path / "table").mkdir()
    (tmp_path / "table/svc.npz").write_text("not arrays")
    with pytest.raises(JaxhpoError, match="Cannot read a recording"):
        ReplayEnv.load(tmp_path)
