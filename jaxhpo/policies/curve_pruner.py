"""The trained actor's verdict on a checkpoint, and a pruner around it for trials on the host."""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo_envs.curves.checkpoints import (
    RUNG_RESOURCES,
    Array,
    Checkpoint,
    ResultRule,
    count_rungs,
    resample_to_rungs,
    summarize_curve,
)
from jaxhpo_envs.curves.features import Context, compute_features, is_prunable
from jaxhpo_envs.curves.history import Incumbent, Peers


def compute_prune_logit(layers: Layers, features: Array, xp: ModuleType) -> Array:
    """Return the actor's output `[...]` for `features` `[..., F]`, without importing Flax."""
    for kernel, bias in layers[:-1]:
        features = xp.tanh(features @ kernel + bias)
    kernel, bias = layers[-1]
    return (features @ kernel + bias)[..., 0]


def judge_checkpoint(
    layers: Layers, checkpoint: Checkpoint, context: Context, xp: ModuleType
) -> Array:
    """Return where to prune in a batch of checkpoints. NumPy's warnings must be off."""
    logit = compute_prune_logit(layers, compute_features(checkpoint, context, xp), xp)
    return (logit > 0) & checkpoint.is_at_new_rung(xp) & is_prunable(checkpoint, context, xp)


def is_due(step: int, previous_step: int) -> bool:
    """Return whether `step` is at a later rung than the `previous_step` judged, which can be -1."""
    return count_rungs(step + 1) > count_rungs(previous_step + 1)


class CurvePruner:
    """Judges trials of which only the complete ones count, against those that have ended.

    A curve is its ascending `steps`, which count from 0, and its `losses` there. A trial's result
    is taken to be its lowest loss, until one completes with a higher result.

    Args:
        max_steps: The steps of a complete trial; None assumes those of the best complete trial.
    """

    def __init__(self, layers: Layers, max_steps: int | None = None) -> None:
        self._max_resource = np.float64(max_steps or math.nan)
        self._layers = [(kernel.astype(float), bias.astype(float)) for kernel, bias in layers]
        self._rule = ResultRule.BEST_IF_COMPLETE
        self._peers = Peers.create_empty(len(RUNG_RESOURCES), np.float64)
        self._incumbent = Incumbent.create_empty(len(RUNG_RESOURCES), np.float64)

    def should_prune(self, steps: Sequence[int], losses: Sequence[float]) -> bool:
        """Return whether to prune a running trial at its last checkpoint, if `is_due`."""
        context = Context(self._peers, self._incumbent, self._rule.value, self._max_resource)
        with np.errstate(all="ignore"):
            checkpoint = self._summarize(steps, losses, len(steps) - 1)
            if not is_prunable(checkpoint, context, np):
                return False
            features = compute_features(checkpoint, context, np)
        return bool(compute_prune_logit(self._layers, features, np) > 0)

    def add_trial(
        self, steps: Sequence[int], losses: Sequence[float], result: float | None = None
    ) -> None:
        """Learn from a trial that has ended. `result` is its final loss, if it is complete."""
        if not steps:
            return
        checkpoints = self._summarize(steps, losses, np.arange(len(steps)))
        last = Checkpoint(*(field[-1] for field in checkpoints))
        curve = resample_to_rungs(checkpoints, np.True_, len(RUNG_RESOURCES), np)
        self._peers = self._peers.add_curve(curve, last.resource, 1.0, np)
        if result is not None:
            # The result itself can be another metric, or be measured on other rows.
            if abs(result - last.value) < abs(result - last.best):
                self._rule = ResultRule.LAST_IF_COMPLETE
            result = last.best if self._rule is ResultRule.BEST_IF_COMPLETE else last.value
            self._incumbent = self._incumbent.add_result(curve, last, result, np)

    def _summarize(
        self, steps: Sequence[int], losses: Sequence[float], indices: Array
    ) -> Checkpoint:
        resources = np.array(steps, float) + 1
        return summarize_curve(resources, np.array(losses, float), indices, self._rule, np)
