"""Random variants of recorded learning curves, so that a pruner suits curves of any kind."""

import math
from collections.abc import Sequence

import numpy as np

from jaxhpo_envs.curves.checkpoints import ResultRule
from jaxhpo_envs.curves.tasks import CurveTask

_RULE_PROBABILITIES = 0.28, 0.24, 0.17, 0.18, 0.13
_MIN_CHECKPOINTS, _MAX_CHECKPOINTS = 5, 1000
_SYNTHETIC_TRIAL_COUNT = 256


def draw_variant(tasks: Sequence[CurveTask], rng: np.random.Generator) -> CurveTask:
    """Return one of `tasks`, or a synthetic task, with random changes.

    Those are of its schedule, metric, noise, costs, result rule and order of trials. A task of
    estimates keeps its values, and one of first fits its rule.
    """
    task = tasks[rng.integers(len(tasks))]
    if task.rule == ResultRule.LAST_ESTIMATE:
        return task
    if rng.random() < 0.15:
        task = _draw_synthetic_task(rng)
    losses, steps, lengths, costs = task.fill_defaults()
    losses = np.where(np.arange(len(steps)) < lengths[:, None], losses, np.nan)
    results = np.fmin.reduce(losses, axis=1)
    lowest, median = np.nanquantile(results, [0, 0.5])
    regrets = (losses - lowest) / (median - lowest or 1.0)
    rule = ResultRule(rng.choice(len(ResultRule), p=_RULE_PROBABILITIES))
    if is_fit := ResultRule.BEST_OF_FIRST_FIT in (rule, task.rule):
        rule = ResultRule.BEST_OF_FIRST_FIT
    if rule is ResultRule.LAST_ESTIMATE:
        regrets, steps = _draw_estimates(np.fmin.reduce(regrets, axis=1), rng)
        task, lengths = CurveTask(regrets), np.full(len(regrets), len(steps))
    elif (lengths == len(steps)).all():
        regrets, steps = _resample_schedule(regrets, rng.random() < (0.7 if is_fit else 0.1), rng)
        lengths = np.full(len(regrets), len(steps))
        if rng.random() < (0.6 if is_fit else 0.07):
            # Training stops by itself soon after its best checkpoint.
            best_steps = steps[np.nan_to_num(regrets, nan=np.inf).argmin(axis=1)]
            lengths = steps.searchsorted(1.3 * best_steps + 2).clip(1, len(steps))
            task = CurveTask(regrets, is_length_known=False)
        elif rng.random() < 0.1:
            lengths = np.ceil(lengths * _draw_log_uniform(rng, 0.2, 1, len(lengths))).astype(int)
    regrets = _distort_metric(regrets, rng)
    if rng.random() < 0.3:
        costs = costs * np.exp(rng.uniform(0.3, 1.2) * rng.normal(size=len(costs)))
    is_ordered = rng.random() < 0.25
    order = _draw_improving_order(regrets, rng) if is_ordered else slice(None)
    is_length_known = rule in (ResultRule.ANY_CHECKPOINT, ResultRule.LAST_ESTIMATE)
    is_length_known = task.is_length_known and (is_length_known or rng.random() < 0.5)
    return CurveTask(
        regrets[order], steps, lengths[order], costs[order], rule, is_length_known, is_ordered
    )


def _draw_log_uniform(
    rng: np.random.Generator, low: float, high: float, shape: int | tuple[int, ...] = ()
) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))


def _draw_synthetic_task(rng: np.random.Generator) -> CurveTask:
    """Return decays at unequal speeds, with overfitting, a warm-up or a learning rate schedule."""
    shape, time = (_SYNTHETIC_TRIAL_COUNT, 1), np.arange(1, 51) / 50
    quality, slowness = rng.normal(size=(2, *shape))
    limit = np.exp(rng.uniform(0.3, 1.5) * quality)
    # The sign says whether good trials start slowly or quickly.
    correlation = rng.uniform(-0.6, 0.8)
    log_time = rng.uniform(0.3, 1.2) * (correlation * quality + slowness) + rng.uniform(-4, -1)
    progress = (time / np.exp(log_time)) ** rng.choice([1, 1, 2, 3])
    decay = (1 + progress) ** -_draw_log_uniform(rng, 0.5, 4)
    losses = limit + (limit.max() * rng.uniform(0.3, 2)) * decay
    schedule = [
        0 * time,
        time < 0.5,
        (time < 0.5) / 2 + (time < 0.75) / 2,
        np.cos(time * np.pi) + 1,
    ]
    losses += _draw_log_uniform(rng, 0.1, 1) * rng.exponential(size=shape) * rng.choice(schedule)
    losses += rng.choice([0, 0.1, 0.5]) * rng.exponential(size=shape) * time
    noise = _draw_log_uniform(rng, 0.003, 0.1) * rng.lognormal(0, 0.5, shape)
    return CurveTask(losses * np.exp(noise * rng.normal(size=losses.shape)))


def _draw_estimates(results: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the running means of folds around `results`, after any samples, and their steps."""
    fold_count = rng.choice([2, 3, 3, 5, 5, 5, 5, 10, 15])
    sample_count = rng.choice([0, 0, 0, 1, 2, 3])
    fold_count = 1 if sample_count and rng.random() < 0.5 else fold_count
    trial_count, noise = len(results), _draw_log_uniform(rng, 0.05, 1.5)
    # A fold is hard or easy for all trials, and suits some kinds of trial more than others.
    kinds = np.column_stack([np.minimum(results, 3), rng.normal(size=(trial_count, 2))])
    interactions = kinds @ rng.normal(size=(3, fold_count)) + rng.normal(
        size=(trial_count, fold_count)
    )
    folds = results[:, None] + noise * (
        rng.uniform(1, 5) * rng.normal(size=fold_count) + interactions / 2
    )
    means = folds.cumsum(axis=1) / np.arange(1, fold_count + 1)
    halvings = np.arange(sample_count, 0, -1)
    deficits = rng.lognormal(0, rng.uniform(0.05, 0.5), (trial_count, 1)) * halvings**1.5
    samples = folds[:, :1] + _draw_log_uniform(rng, 0.5, 8) * deficits
    samples += noise * halvings * rng.normal(size=samples.shape) / 2
    work = np.concatenate([4.0**-halvings, np.ones(fold_count)])
    return np.hstack([samples, means]), np.round(work.cumsum() / work[0]).astype(int) - 1


def _resample_schedule(
    losses: np.ndarray, is_geometric: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `losses` at other checkpoints, perhaps of a shorter training, and their steps."""
    width = losses.shape[1]
    end = width if rng.random() < 0.7 else rng.uniform(0.3, 1) * width
    count = round(end)
    if rng.random() < 0.6:
        count = int(
            _draw_log_uniform(rng, _MIN_CHECKPOINTS, _MAX_CHECKPOINTS * rng.choice([0.1, 1]))
        )
    resources = np.arange(1.0, max(count, 2) + 1)
    if is_geometric:
        resources = np.unique(np.round(np.geomspace(1, resources[-1], rng.integers(5, 30))))
    positions = resources / resources[-1] * end - 1
    # Before the first recorded checkpoint, a trial comes linearly from a loss that all share.
    start = np.full((len(losses), 1), np.nanquantile(losses[:, 0], 0.9))
    padded, indices = np.hstack([start, losses]), np.ceil(positions).astype(int).clip(0, width - 1)
    fraction = indices - positions
    resampled = padded[:, indices] * fraction + padded[:, indices + 1] * (1 - fraction)
    # Steps can count batches, and start from 0, from 1 or from one interval.
    interval = rng.integers(1, _MAX_CHECKPOINTS // resources[-1] + 1) if rng.random() < 0.3 else 1
    offset = rng.choice([interval, 1, 1, 0])
    return resampled, (resources * interval - offset).astype(int)


def _distort_metric(regrets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `regrets` as another metric might give them: bounded, noisy, discrete or diverging."""
    trial_count, width = regrets.shape
    if rng.random() < 0.25:
        bound = _draw_log_uniform(rng, 2, 30)
        regrets = bound * np.tanh(regrets / bound)
    if rng.random() < 0.3:
        noise = _draw_log_uniform(rng, 0.01, 0.4) * rng.lognormal(0, 0.4, (trial_count, 1))
        regrets = regrets + noise * rng.normal(size=regrets.shape)
    if rng.random() < 0.15:
        resolution = _draw_log_uniform(rng, 0.03, 0.7)
        regrets = np.round(regrets / resolution) * resolution
    if rng.random() < 0.15:
        onset = rng.exponential(width * _draw_log_uniform(rng, 1, 20), (trial_count, 1))
        growth = np.maximum(np.arange(width) - onset, 0) / width
        regrets = regrets + np.where(growth > rng.random() ** 2, np.nan, np.expm1(20 * growth))
    return regrets


def _draw_improving_order(regrets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an order of trials in which good ones become more frequent."""
    ranks = np.fmin.reduce(regrets, axis=1).argsort().argsort() / len(regrets)
    return np.argsort(rng.normal(size=len(ranks)) * rng.uniform(0.3, 1) - ranks)
