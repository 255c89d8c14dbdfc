"""The A2C update as a policy makes it: only in some steps."""

import jax
import numpy as np

from jaxhpo import agent
from jaxhpo.agent.sharding import cast_to_varying, get_varying_axes

NO_METRICS = jax.tree.map(np.float32, agent.A2CMetrics._make([np.nan] * 4))


def update_if_due(
    is_due: jax.Array, learner: agent.A2CState, rollout: agent.Rollout
) -> tuple[agent.A2CState, agent.A2CMetrics]:
    """Return the result of `agent.update` if `is_due`, and otherwise `learner` and NaN metrics."""

    def skip_update() -> tuple[agent.A2CState, agent.A2CMetrics]:
        return learner, cast_to_varying(NO_METRICS, get_varying_axes(learner))

    return jax.lax.cond(is_due, lambda: agent.update(learner, rollout), skip_update)
