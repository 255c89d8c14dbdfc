"""The learned pruner's view of a curve, and its verdicts with the shipped weights."""

import numpy as np
import pytest

from curves import draw_curves, run_search
from jaxhpo.policies.pretrained.weights import load_shipped_weights, load_weights
from jaxhpo_envs.curves.checkpoints import ResultRule, resample_to_rungs, summarize_curve
from jaxhpo_envs.curves.history import PEER_COUNT, Peers

LAYERS = load_shipped_weights().pruner


def test_a_checkpoint_matches_hand_computed_values():
    resources, values = np.array([1.0, 2, 4, 8, 16]), np.array([9, 5, np.nan, 3, 4])
    checkpoint = summarize_curve(resources, values, 4, ResultRule.BEST_IF_COMPLETE, np)
    assert checkpoint._asdict() == {
        "rung": 13,
        "half_rung": 7,
        "count": 5,
        "resource": 16,
        "previous_resource": 8,
        "value": 4,
        "previous_value": 3,
        "first_value": 9,
        "best": 3,
        "best_at_half": 3,
        "best_at_quarter": 5,
        "best_resource": 8,
    }
    assert summarize_curve(resources, values, 4, ResultRule.LAST_ESTIMATE, np).best == 4


def test_a_skipped_rung_has_the_value_of_the_one_before():
    resources, values = np.array([2.0, 5, 6]), np.array([7.0, 4, 1])
    checkpoints = summarize_curve(resources, values, np.arange(3), ResultRule.ANY_CHECKPOINT, np)
    curve = resample_to_rungs(checkpoints, np.array([True, True, False]), 7, np)
    np.testing.assert_array_equal(curve, [np.nan, 7, 7, 7, 4, np.nan, np.nan])


def test_peers_hold_the_latest_values_at_each_rung():
    peers = Peers.create_empty(2, float)
    for value in range(PEER_COUNT + 3):
        peers = peers.add_curve(np.array([value, np.nan if value else 0]), 1, 2, np)
    assert sorted(peers.values[0]) == list(range(3, PEER_COUNT + 3))
    assert (peers.counts.tolist(), peers.work) == ([PEER_COUNT + 3, 1], 2 * (PEER_COUNT + 3))


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e12, 0), (1, 1e6), (1e-3, -5)])
def test_verdicts_do_not_depend_on_offset_or_scale(scale, offset):
    curves = draw_curves(0)
    assert (run_search(LAYERS, curves * scale + offset) == run_search(LAYERS, curves)).all()


def measure_pruner(layers, step_count, noise):
    """Return the fraction of steps that run, and the mean rank of the best complete trial."""
    fractions, ranks = [], []
    for seed in range(4):
        curves = draw_curves(seed, step_count=step_count, noise=noise)
        lengths, results = run_search(layers, curves), curves.min(axis=1)
        fractions.append(lengths.mean() / step_count)
        ranks.append((results < results[lengths == step_count].min()).sum())
    return np.mean(fractions), np.mean(ranks)


@pytest.mark.parametrize(
    ("step_count", "noise", "max_fraction"), [(5, 0.01, 0.5), (30, 0.05, 0.3), (1000, 0.01, 0.25)]
)
def test_the_shipped_weights_save_training_and_find_a_good_trial(step_count, noise, max_fraction):
    fraction, rank = measure_pruner(LAYERS, step_count, noise)
    assert fraction < max_fraction
    assert rank <= 2


def test_zeroed_weights_save_nothing_and_eager_ones_lose_good_trials(eager_agent):
    assert measure_pruner([(0 * kernel, 0 * bias) for kernel, bias in LAYERS], 30, 0.01) == (1, 0)
    assert measure_pruner(load_weights(eager_agent).pruner, 30, 0.01)[1] > 5


@pytest.mark.parametrize("seed", range(3))
def test_the_trial_with_the_best_checkpoint_completes(seed, eager_agent):
    curves = draw_curves(seed, noise=0.3) - draw_curves(seed, noise=0) * [0, *[1] * 29] / 2
    curves[:, 0] -= 4
    lengths = run_search(load_weights(eager_agent).pruner, curves)
    seen = np.where(np.arange(30) < lengths[:, None], curves, np.inf).min(axis=1)
    assert lengths[seen.argmin()] == 30


def test_diverging_and_constant_curves_are_pruned():
    curves = draw_curves(0)
    curves[10], curves[20, 1:], curves[30] = np.nan, np.inf, 10.0
    assert run_search(LAYERS, curves)[[10, 20, 30]].max() <= 5
