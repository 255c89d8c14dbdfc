"""Verdicts on a `Tuner`'s running trials, and what a pruned trial counts as."""

from collections import Counter, deque

from jaxhpo.policies.curve_pruner import CurvePruner, is_due
from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo.search.tuner_trial import Trial

type LossCurve = tuple[list[int], list[float]]


class TrialPruner:
    """Adapts a `CurvePruner` to trials whose value times `sign` is a reward."""

    def __init__(self, layers: Layers, max_steps: int | None, sign: float) -> None:
        self._pruner, self._max_steps, self._sign = CurvePruner(layers, max_steps), max_steps, sign
        # Added at the next verdict, so that reopening a study to read it stays fast.
        self._pending_trials: deque[Trial] = deque()
        # Extended by each report, so that one between two rungs takes constant time.
        self._running_curves: dict[int, LossCurve] = {}
        self._complete_counts_by_last_step: Counter[int] = Counter()

    def add_trial(self, trial: Trial) -> None:
        """Record `trial`, which has ended. Verdicts depend on the order of these calls."""
        self._running_curves.pop(trial.number, None)
        if trial.last_step is not None:
            self._pending_trials.append(trial)
            if trial.state == "complete":
                self._complete_counts_by_last_step[trial.last_step] += 1

    def discard_curve(self, trial: Trial) -> None:
        """Drop the cached curve of `trial`, whose next report may replace earlier ones."""
        self._running_curves.pop(trial.number, None)

    def judge_report(self, trial: Trial, step: int) -> bool:
        """Return whether to prune `trial` at `step`, its last. Call it once for each report."""
        if curve := self._running_curves.get(trial.number):
            curve[0].append(step)
            curve[1].append(-self._sign * trial.reported_values[step])
        else:
            curve = self._running_curves[trial.number] = self._get_loss_curve(trial)
        if not is_due(step, curve[0][-2] if len(curve[0]) > 1 else -1):
            return False
        # Where another trial has completed, this one may have no training left to save.
        if self._max_steps is None and step in self._complete_counts_by_last_step:
            return False
        while self._pending_trials:
            ended = self._pending_trials.popleft()
            result = None if ended.value is None else -self._sign * ended.value
            self._pruner.add_trial(*self._get_loss_curve(ended), result)
        return self._pruner.should_prune(*curve)

    def get_training_fraction(self, trial: Trial) -> float:
        """Return 1, or the steps of a pruned `trial` over the mean of the complete trials'."""
        counts = self._complete_counts_by_last_step
        if trial.state != "pruned" or trial.last_step is None or not counts:
            return 1.0
        mean_steps = sum((step + 1) * count for step, count in counts.items()) / counts.total()
        return min((trial.last_step + 1) / mean_steps, 1.0)

    def _get_loss_curve(self, trial: Trial) -> LossCurve:
        values = trial.reported_values
        return list(values), [-self._sign * value for value in values.values()]
