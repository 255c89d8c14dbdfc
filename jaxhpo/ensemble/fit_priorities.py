"""The order of a blend's fits under a time budget: by their expected gain for each second.

The order does not depend on the budget, so more time only adds fits.
"""

import math
from collections.abc import Sequence

from jaxhpo.ensemble.blend_retention import BlendRetention
from jaxhpo_envs.evaluation.budget import TimeBudget
from jaxhpo_envs.evaluation.records import TrialKind
from jaxhpo_envs.evaluation.scheduler import RunnableFit

# Gains are in units of that from averaging many fold models of the whole blend. The first fit of
# the n-th trial gains this over n.
_NEW_TRIAL_GAIN = 0.6
# The standard error of a weight that was selected on one validation row.
_WEIGHT_STD_ERROR = 3.0


def prioritize_fits(
    retention: BlendRetention, budget: TimeBudget, fits: Sequence[RunnableFit]
) -> list[RunnableFit]:
    """Return `fits` by descending priority, with one that `is_needed` for each worker.

    Averaging k models leaves 1 / k of the variance of one, so a further fold gains less than the
    one before, in proportion to its trial's weight in the blend.
    """
    costs, seconds_left = retention.costs, budget.seconds_left
    weight_error = _WEIGHT_STD_ERROR / math.sqrt(len(costs.problem.splits[0][1]))

    def get_priority(fit: RunnableFit) -> tuple[bool, float]:
        trial, split = fit.trial, fit.step.split
        if trial.kind is not TrialKind.SEARCH or not (trial.number or split):
            return True, math.inf
        gain = _NEW_TRIAL_GAIN / (trial.number + 1)
        if split:
            weight = retention.weights.get(trial.number, gain / 2)
            # A fold counts only after the first, so it must not precede that.
            max_gain = math.inf if trial.path else gain
            gain = min((weight + weight_error) / (split * (split + 1)), max_gain)
        seconds = costs.estimate_next_fit_seconds(trial)
        return seconds < seconds_left, gain / seconds

    ordered = sorted(fits, key=get_priority, reverse=True)
    return [fit._replace(is_needed=index < costs.pool.size) for index, fit in enumerate(ordered)]
