"""Recorded learning curves, and the table of decisions that `CurveEnv` replays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxhpo_envs.curves.checkpoints import Array, Checkpoint, ResultRule, get_rung, summarize_curve
from jaxhpo_envs.errors import JaxhpoError

# Regret is in units of the median trial's. Below the first bound it is noise.
MIN_REGRET, MAX_REGRET = 0.02, 10.0


@dataclass(frozen=True)
class CurveTask:
    """The learning curves of one tuning problem.

    Attributes:
        losses: `[trials, checkpoints]`; lower is better, and NaN means that a trial has diverged.
        steps: `[checkpoints]`, ascending from at least 0. By default 0, 1, 2 and so on.
        lengths: `[trials]`, the number of checkpoints that each has. By default all.
        costs: `[trials]`, the work of one step, in any unit. By default equal.
        rule: Which value of a trial is its result.
        is_length_known: Whether the pruner is told each trial's last step.
        is_ordered: Replay the trials in their order, as that of a sampler that learns.
    """

    losses: np.ndarray
    steps: np.ndarray | None = None
    lengths: np.ndarray | None = None
    costs: np.ndarray | None = None
    rule: ResultRule = ResultRule.ANY_CHECKPOINT
    is_length_known: bool = True
    is_ordered: bool = False

    def fill_defaults(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return `losses`, `steps`, `lengths` and `costs`, after checking them."""
        losses = np.asarray(self.losses, float)
        if losses.ndim != 2 or min(losses.shape) < 2 or not np.isfinite(losses).any():
            raise JaxhpoError(
                f"losses has shape {losses.shape}, expected (trials, checkpoints) with at least 2"
                " of each, and a finite value."
            )
        trial_count, width = losses.shape
        steps = np.arange(width) if self.steps is None else np.asarray(self.steps)
        lengths = np.full(trial_count, width) if self.lengths is None else np.asarray(self.lengths)
        costs = np.ones(trial_count) if self.costs is None else np.asarray(self.costs, float)
        if steps.shape != (width,) or not (np.diff(steps, prepend=-1) >= 1).all():
            raise JaxhpoError(f"steps must be {width} ascending integers from at least 0.")
        if lengths.shape != (trial_count,) or not ((lengths >= 1) & (lengths <= width)).all():
            raise JaxhpoError(f"lengths must be {trial_count} integers from 1 to {width}.")
        if costs.shape != (trial_count,) or not ((costs > 0) & (costs < np.inf)).all():
            raise JaxhpoError(f"costs must be {trial_count} finite numbers above 0.")
        return losses, steps, lengths, costs


class Decision(NamedTuple):
    """The part of a table row that follows its `Checkpoint`. Values are regrets.

    Attributes:
        max_resource, cost: As in `Context`. The mean work of a whole trial is 1.
        result: That of the trial if it ends here; infinite if it would have none.
        final_result, final_resource: Its result if it is never pruned, and when it is reached.
    """

    max_resource: Array
    cost: Array
    is_last: Array
    result: Array
    final_result: Array
    final_resource: Array


class DecisionTable(NamedTuple):
    """The decisions of several tasks: a row for each rung that a trial reaches, and for its end.

    Attributes:
        rows: `[R, F]`, a `Checkpoint` and a `Decision`.
        first_rows: For each trial of all tasks, the index of its first row.
        tasks: `[T, 4]`: the index of a task's first trial, its trial count, its rule, `is_ordered`.
    """

    rows: Array
    first_rows: Array
    tasks: Array

    @classmethod
    def from_tasks(cls, tasks: Sequence[CurveTask]) -> DecisionTable:
        if not tasks:
            raise JaxhpoError("tasks is empty, expected at least one CurveTask.")
        rows, row_counts = zip(*map(_tabulate_task, tasks), strict=True)
        counts, trial_counts = np.concatenate(row_counts), np.array([*map(len, row_counts)])
        settings = np.array([(task.rule, task.is_ordered) for task in tasks])
        task_rows = np.column_stack([trial_counts.cumsum() - trial_counts, trial_counts, settings])
        first_rows = counts.cumsum() - counts
        return cls(np.concatenate(rows), first_rows.astype(np.int32), task_rows.astype(np.int32))


def _tabulate_task(task: CurveTask) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `task`, and how many of them each trial has."""
    losses, steps, lengths, costs = task.fill_defaults()
    resources, rule, last = steps + 1.0, ResultRule(task.rule), lengths - 1
    values = np.where(
        np.isfinite(losses) & (np.arange(len(steps)) <= last[:, None]), losses, np.inf
    ).T
    is_best_counted = rule not in (ResultRule.LAST_IF_COMPLETE, ResultRule.LAST_ESTIMATE)
    result_indices = values.argmin(axis=0) if is_best_counted else last
    results = values[result_indices, np.arange(len(last))]
    lowest, *others = np.unique(results[results < np.inf]).tolist() or [0.0]
    unit = np.median(others) - lowest if others else 1.0
    values, results = (values - lowest) / unit, (results - lowest) / unit

    is_new_rung = np.diff(get_rung(resources, np), prepend=-1) > 0
    indices = np.union1d(np.flatnonzero(is_new_rung), last)
    checkpoint = summarize_curve(resources, values, indices, rule, np)
    is_last, is_any = indices[:, None] == last, rule is ResultRule.ANY_CHECKPOINT
    decision = Decision(
        resources[last] if task.is_length_known else np.nan,
        costs / np.mean(costs * resources[last]),
        is_last,
        checkpoint.best if is_any else np.where(is_last, results, np.inf),
        results,
        resources[result_indices if is_any else last],
    )
    is_row = (is_last | is_new_rung[indices, None] & (indices[:, None] < last)).T
    rows = np.empty((is_row.sum(), len(Checkpoint._fields + Decision._fields)), np.float32)
    with np.errstate(over="ignore"):
        for column, field in zip(rows.T, (*checkpoint, *decision), strict=True):
            column[:] = np.broadcast_to(field, is_last.shape).T[is_row]
    return rows, is_row.sum(axis=1)
