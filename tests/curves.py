"""Synthetic learning curves, and a sequential search on them."""

import numpy as np

from jaxhpo.policies.curve_pruner import CurvePruner, is_due


def draw_curves(seed, trial_count=60, step_count=30, noise=0.01):
    """Return losses that decay at unequal speeds to unequal limits."""
    rng = np.random.default_rng(seed)
    limits, speeds = rng.lognormal(0, 0.5, (2, trial_count, 1))
    progress = speeds * np.linspace(0, 8, step_count + 1)[1:]
    return limits + 3 * np.exp(-progress) + rng.normal(0, noise, progress.shape)


def run_search(layers, curves, get_result=min):
    """Return the number of steps that each trial runs under `CurvePruner`."""
    pruner, lengths = CurvePruner(layers, curves.shape[1]), []
    for curve in curves.tolist():
        for count in range(1, len(curve) + 1):
            if is_due(count - 1, count - 2) and pruner.should_prune(range(count), curve[:count]):
                break
        result = get_result(curve) if count == len(curve) else None
        pruner.add_trial(range(count), curve[:count], result)
        lengths.append(count)
    return np.array(lengths)
