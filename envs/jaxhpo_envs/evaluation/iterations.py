"""A fit's checkpoints inside a worker: measuring them, and choosing where the fit stops."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxhpo_envs.evaluation.records import Checkpoint
from jaxhpo_envs.families.stages import Stage
from jaxhpo_envs.pools import Control

# Boosting has stalled when 1.3 times the best iteration, plus 15 rounds, has brought no gain.
# A gain is a fraction of the lowest loss plus one of the first, so a loss that nears 0 stalls too.
_STALL_GROWTH, _STALL_ROUNDS = 1.3, 15
_GAIN_OF_LOWEST, _GAIN_OF_FIRST = 2e-3, 5e-4
# With few validation rows the first fraction is larger: this over the root of their number.
_GAIN_STD_ERRORS = 0.12
REPORT_INTERVAL_SECONDS = 0.1


def get_fixed_checkpoints(iteration_count: int) -> set[int]:
    """Return the checkpoints of a fit of exactly `iteration_count` iterations: 8, 16, 32, ..."""
    return {2**power for power in range(3, iteration_count.bit_length())} | {iteration_count}


class CurveRecorder:
    """Measures the validation loss of a fit's stages, adds it to `checkpoints` and reports those.

    The loss is the log-loss or the squared error: a metric such as accuracy can stay flat for many
    iterations while the model improves.

    Args:
        compute_score: Returns the search's own metric for a stage, or None.
    """

    def __init__(
        self,
        control: Control,
        y: np.ndarray,
        weights: np.ndarray | None,
        checkpoints: list[Checkpoint],
        compute_score: Callable[[Stage], float | None] = lambda _: None,
    ) -> None:
        self._compute_score = compute_score
        self._control, self._y, self._weights = control, y, weights
        self._reported_at = time.perf_counter()
        self.checkpoints = checkpoints

    def record(self, stages: Iterable[Stage], skipped: set[int]) -> Iterator[Stage]:
        """Yield the `stages` that are models. Those of the sizes in `skipped` are not measured."""
        for stage in stages:
            iteration = stage.checkpoint_iteration or stage.size
            if iteration is not None and iteration not in skipped:
                loss = np.average(stage.models[0].compute_losses(self._y), weights=self._weights)
                self.checkpoints.append(
                    Checkpoint(iteration, float(loss), self._compute_score(stage))
                )
                if (now := time.perf_counter()) > self._reported_at + REPORT_INTERVAL_SECONDS:
                    self._control.report(tuple(self.checkpoints))
                    self._reported_at = now
            if stage.checkpoint_iteration is None:
                yield stage

    def stop_at_stall(self, stages: Iterable[Stage]) -> tuple[list[Stage], int]:
        """Return the recorded `stages` around the lowest loss, and the iteration that has it."""
        retained: list[Stage] = []
        fraction = max(_GAIN_OF_LOWEST, _GAIN_STD_ERRORS / math.sqrt(len(self._y)))
        lowest_loss, best_iteration = math.inf, 0
        for stage in stages:
            iteration, loss, _ = self.checkpoints[-1]
            min_gain = _GAIN_OF_FIRST * self.checkpoints[0].loss
            if loss < lowest_loss * (1 - fraction) - min_gain or not retained:
                lowest_loss, best_iteration = loss, iteration
            retained = [old for old in (*retained, stage) if 2 * (old.size or 0) >= best_iteration]
            if iteration >= _STALL_GROWTH * best_iteration + _STALL_ROUNDS:
                break
        return retained, best_iteration


def stop_in_time(
    stages: Iterable[Stage], iterations: Sequence[int], seconds: float
) -> Iterator[Stage]:
    """Yield `stages` until the next of `iterations` would likely be reached after `seconds`."""
    next_iterations = dict(zip(iterations, [*iterations[1:], iterations[-1]], strict=True))
    first = None
    for stage in stages:
        yield stage
        first = first or stage
        assert stage.size is not None and first.size is not None
        # The first stage includes the set-up, so the rate is measured from there.
        rate = (stage.seconds - first.seconds) / max(stage.size - first.size, 1)
        if stage.seconds + rate * (next_iterations[stage.size] - stage.size) > seconds:
            return
