import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo.policies import batch_pruner
from jaxhpo.policies.pruned_rewards import estimate_excess_loss, estimate_pruned_reward
from jaxhpo_envs.curves.features import FEATURE_COUNT

INCUMBENT_LOSSES = {0: 9.0, 2: 5.0, 4: 1.0, 6: 2.0}


@pytest.mark.parametrize(
    ("losses", "expected_loss"),
    [
        pytest.param({0: 15.0}, 8.0, id="gap at the same step"),
        pytest.param({0: 20.0, 3: 9.0}, 6.0, id="step that the incumbent did not report"),
        pytest.param({0: 9.0, 2: math.nan, 3: -math.inf}, 6.0, id="best finite value"),
        pytest.param({0: 5.0}, 3.0, id="ahead at that step"),
        pytest.param({0: 0.5}, 2.0, id="ahead of the whole curve"),
        pytest.param({8: 4.0}, 5.0, id="after the incumbent's last step"),
    ],
)
@pytest.mark.parametrize(("sign", "offset", "scale"), [(-1, 0, 1), (1, 1e6, 1e-3)])
def test_reward_matches_hand_computed_value(losses, expected_loss, sign, offset, scale):
    values, incumbent_values = (
        {step: offset - sign * scale * loss for step, loss in curve.items()}
        for curve in (losses, INCUMBENT_LOSSES)
    )
    reward = estimate_pruned_reward(values, incumbent_values, -2 * scale, sign)
    assert reward == pytest.approx(-expected_loss * scale)


def test_best_value_is_used_without_an_incumbent_curve():
    assert estimate_pruned_reward({0: 3.0, 1: 4.0}, {}, -math.inf, -1) == -3
    assert estimate_pruned_reward({0: 3.0}, {}, -1.0, -1) == -3
    assert estimate_pruned_reward({0: 3.0}, {}, -5.0, -1) == -5
    assert estimate_pruned_reward({0: 3.0}, {5: 1.0}, -1.0, -1) == -3


def test_trial_without_a_finite_value_is_a_failure():
    assert math.isnan(estimate_pruned_reward({0: math.inf}, INCUMBENT_LOSSES, -1.0, -1))


def test_excess_loss_is_the_same_in_numpy_and_under_jit():
    arguments = np.float32([15, 5, 0.5, 3]), np.float32([9, 9, 9, np.inf]), np.float32(1)
    traced = jax.jit(estimate_excess_loss, static_argnums=3)(*arguments, jnp)
    assert traced.tolist() == estimate_excess_loss(*arguments, np).tolist() == [6, 1, 0, 2]


@pytest.mark.slow
def test_batch_pruner_estimates_the_result_of_a_pruned_trial_only():
    state, results = batch_pruner.init(1, 2, np.float32), []
    for loss, logit in [(9, -1), (1, -1), (15, 1), (np.nan, 1), (0.5, 1)]:
        layers = [(np.zeros((FEATURE_COUNT, 1), np.float32), np.float32([logit]))]
        state, verdicts = batch_pruner.step(layers, state, np.float32([loss]))
        results += verdicts.results.tolist()
    assert results == [9, 1, 7, math.inf, 0.5]
