"""The pruner's view of a checkpoint. It does not depend on the offset or scale of the values."""

from types import ModuleType
from typing import NamedTuple

from jaxhpo_envs.curves.checkpoints import Array, Checkpoint, ResultRule
from jaxhpo_envs.curves.history import PEER_COUNT, Incumbent, Peers

FEATURE_COUNT = 33
# The range of the counts and ratios that training covers, as a logarithm.
_MAX_LOG = 6.0


class Context(NamedTuple):
    """All that a decision depends on, apart from the trial's curve.

    Attributes:
        rule: A `ResultRule`.
        max_resource: The resource at which the trial completes; NaN to assume the incumbent's.
        cost: The trial's work for one unit of resource, in any unit that all trials share.
    """

    peers: Peers
    incumbent: Incumbent
    rule: Array
    max_resource: Array
    cost: Array = 1.0

    def get_max_resource(self, xp: ModuleType) -> Array:
        return xp.where(xp.isnan(self.max_resource), self.incumbent.resource, self.max_resource)[()]


def is_prunable(checkpoint: Checkpoint, context: Context, xp: ModuleType) -> Array:
    """Return False at the last checkpoint, and for the best trial if it must complete to count."""
    rule, incumbent = context.rule, context.incumbent
    value = xp.where(rule == ResultRule.LAST_IF_COMPLETE.value, checkpoint.value, checkpoint.best)
    # An estimate is comparable only with one from the same folds or rows.
    has_estimate = (rule == ResultRule.LAST_ESTIMATE.value) & (incumbent.result < xp.inf)
    is_leading = value <= incumbent.curve[checkpoint.rung]
    is_best = xp.where(has_estimate, is_leading, value < incumbent.result)
    must_complete = is_best & (rule != ResultRule.ANY_CHECKPOINT.value)
    return ~must_complete & (checkpoint.resource != context.get_max_resource(xp))


def compute_features(checkpoint: Checkpoint, context: Context, xp: ModuleType) -> Array:
    """Return `[..., FEATURE_COUNT]` for one checkpoint or `[Q]`. NumPy's warnings must be off."""
    peers, incumbent, best = context.peers, context.incumbent, checkpoint.best
    rung, resource, max_resource = (
        checkpoint.rung,
        checkpoint.resource,
        context.get_max_resource(xp),
    )
    peer_values, incumbent_value = peers.values[rung], incumbent.curve[rung]
    peer_count = xp.minimum(peers.counts[rung], PEER_COUNT) + 1.0
    lowest_peer = xp.fmin(peer_values, xp.inf).min(-1)
    lower_count = (peer_values < best[..., None]).sum(-1)
    gap, recent_gain = best - incumbent.result, checkpoint.best_at_half - best

    zero = 0.0 * resource

    def stack(*columns: Array) -> Array:
        return xp.asarray([zero + column for column in columns]).T

    differences = stack(
        gap,
        best - lowest_peer,
        best - incumbent_value,
        recent_gain,
        checkpoint.best_at_quarter - checkpoint.best_at_half,
        checkpoint.previous_value - checkpoint.value,
        checkpoint.value - best,
        checkpoint.first_value - best,
        incumbent_value - incumbent.best,
        incumbent.curve[checkpoint.half_rung] - incumbent_value,
        incumbent_value - lowest_peer,
        incumbent.result - incumbent.best,
        _compute_geometric_mean(peer_values - lowest_peer[..., None], xp),
    )
    scale = _compute_geometric_mean(differences, xp)
    # A difference from a trial that is absent, or has diverged, is unknown.
    differences = xp.where(xp.isfinite(differences), 4 * differences / scale[..., None], 0)
    ratios = stack(
        checkpoint.count,
        resource / max_resource,
        resource / checkpoint.best_resource,
        resource / incumbent.best_resource,
        resource / (resource - checkpoint.previous_resource),
        peers.counts.max() + 1,
        peers.counts[rung] + 1,
        lower_count + 1,
        peers.work / (context.cost * max_resource) + 1,
        (context.cost * peers.resource / peers.work) ** 2,
    )
    logs = xp.concatenate(
        [xp.arcsinh(differences), xp.log(ratios), xp.arcsinh(gap / recent_gain)[..., None]], -1
    )
    fractions = stack(
        xp.minimum(resource / max_resource, 1),
        (lower_count + 0.5) / peer_count,
        ((peer_values < incumbent_value[..., None]).sum(-1) + 0.5) / peer_count,
        incumbent.result == xp.inf,
        checkpoint.value == xp.inf,
        *(context.rule == rule for rule in range(1, len(ResultRule))),
    )
    features = xp.concatenate(
        [xp.minimum(xp.maximum(logs, -_MAX_LOG), _MAX_LOG) / 3, fractions], -1
    )
    return xp.where(xp.isnan(features), 0, features)


def _compute_geometric_mean(values: Array, xp: ModuleType) -> Array:
    """Return that of the magnitudes along the last axis that are finite and not 0; else NaN."""
    logs = xp.log(xp.abs(values))
    is_valid = xp.isfinite(logs)
    return xp.exp(xp.where(is_valid, logs, 0).sum(-1) / is_valid.sum(-1))
