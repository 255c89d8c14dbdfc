"""Optuna studies with each pruner, and replays of recorded learning curves."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna

MAX_STEPS = 50
# The values that can be a study's result, by the name that the result files use.
DEFINITIONS = {
    "best": "the best value of a complete trial",
    "any": "the best checkpoint of any trial",
    "last": "the last value of a complete trial",
}
OPTUNA_PRUNERS: dict[str, Callable[[], optuna.pruners.BasePruner]] = {
    "MedianPruner": optuna.pruners.MedianPruner,
    "HyperbandPruner": lambda: optuna.pruners.HyperbandPruner(1, MAX_STEPS),
    "SuccessiveHalvingPruner": lambda: optuna.pruners.SuccessiveHalvingPruner(1),
}
_DIVERGED_LOSS = 1e3


class Trials(NamedTuple):
    """The number of steps that each trial of a study ran, and whether it completed."""

    lengths: np.ndarray
    is_complete: np.ndarray


class RecordedTask(NamedTuple):
    """The `valid` and `test` losses `[configurations, MAX_STEPS]` of one model on one table."""

    name: str
    valid: np.ndarray
    test: np.ndarray

    def shuffle(self, seed: int, trial_count: int) -> RecordedTask:
        """Return `trial_count` configurations: a random permutation, repeated as necessary."""
        rng = np.random.default_rng([seed, *self.name.encode()])
        order = np.resize(rng.permutation(len(self.valid)), trial_count)
        return RecordedTask(self.name, self.valid[order], self.test[order])

    def compute_log_regret(self, losses: np.ndarray) -> np.ndarray:
        """Return that of `losses`, in units of the median configuration's regret."""
        optimum = self.valid.min()
        scale = np.median(self.valid.min(axis=1)) - optimum + 1e-6
        return np.log(((losses - optimum) / scale).clip(0, 10) + 0.02)


class HalvingSettings(NamedTuple):
    """Asynchronous successive halving, with a limit on the steps without a new best value."""

    min_resource: int
    factor: float
    stall_limit: int


HALVING_GRID = list(
    itertools.starmap(
        HalvingSettings, itertools.product([1, 2, 3, 5], [1.5, 2, 3, 4, 6], [2, 4, 8, 16, 99])
    )
)


def load_tasks(path: Path, group: str) -> list[RecordedTask]:
    """Return the tasks of the `.npz` file `path` that are named `group/TABLE/MODEL`."""
    with np.load(path) as arrays:
        valid, test = (np.fmin(arrays[key], _DIVERGED_LOSS) for key in ("valid", "test"))
        tasks = map(RecordedTask, arrays["names"].tolist(), valid, test, strict=True)
    return [task for task in tasks if task.name.startswith(f"{group}/")]


def create_pruner(name: str) -> optuna.pruners.BasePruner:
    if name in OPTUNA_PRUNERS:
        return OPTUNA_PRUNERS[name]()
    # Imported here, so that the start-up time of a peer does not include it.
    from jaxhpo import OptunaPruner

    return OptunaPruner(max_steps=MAX_STEPS)


def run_study(
    sampler: optuna.samplers.BaseSampler,
    pruner: optuna.pruners.BasePruner,
    study_name: str,
    train: Callable[[optuna.Trial], Iterable[float]],
    step_count: int,
    returns_last: bool = False,
) -> Trials:
    """Start trials until `step_count` steps have run. `train` yields a trial's losses.

    `study_name` determines the brackets of `HyperbandPruner`.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler, pruner=pruner, study_name=study_name)
    lengths: list[int] = []
    while sum(lengths) < step_count:
        trial, losses = study.ask(), []
        for step, loss in enumerate(train(trial)):
            losses.append(loss)
            trial.report(loss, step)
            if step < MAX_STEPS - 1 and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, losses[-1] if returns_last else min(losses))
        lengths.append(len(losses))
    return Trials(np.array(lengths), np.equal(lengths, MAX_STEPS))


def replay_study(
    pruner: optuna.pruners.BasePruner,
    curves: np.ndarray,
    step_count: int,
    study_name: str,
    returns_last: bool = False,
) -> Trials:
    """Run a study whose trial number `n` reports `curves[n]`."""
    return run_study(
        optuna.samplers.RandomSampler(0),
        pruner,
        study_name,
        lambda trial: curves[trial.number].tolist(),
        step_count,
        returns_last,
    )


def replay_without_pruning(step_count: int) -> Trials:
    trial_count = math.ceil(step_count / MAX_STEPS)
    return Trials(np.full(trial_count, MAX_STEPS), np.ones(trial_count, bool))


def replay_halving(settings: HalvingSettings, curves: np.ndarray, step_count: int) -> Trials:
    """Replay `curves`. A trial that stalls is complete, as when an objective returns early."""
    resources = {round(settings.min_resource * settings.factor**power) for power in range(10)}
    rungs: dict[int, list[float]] = {resource: [] for resource in resources}
    lengths, is_complete, total = [], [], 0
    for curve in curves:
        best, best_length, is_pruned = math.inf, 0, False
        for length in range(1, MAX_STEPS + 1):
            if (loss := curve.item(length - 1)) < best:
                best, best_length = loss, length
            if (rung := rungs.get(length)) is not None:
                rung.insert(rank := bisect.bisect_left(rung, best), best)
                is_pruned = length < MAX_STEPS and rank >= max(len(rung) // settings.factor, 1)
            if is_pruned or length - best_length >= settings.stall_limit:
                break
        lengths.append(length)
        is_complete.append(not is_pruned)
        if (total := total + length) >= step_count:
            break
    return Trials(np.array(lengths), np.array(is_complete))


def replay_policy(curves: np.ndarray, step_count: int) -> Trials:
    """Replay `curves` with the shipped pruner under `ResultRule.ANY_CHECKPOINT`."""
    from jaxhpo.policies.curve_pruner import judge_checkpoint
    from jaxhpo.policies.pretrained.weights import load_shipped_weights
    from jaxhpo_envs.curves import checkpoints, features, history

    layers, rule = load_shipped_weights().pruner, checkpoints.ResultRule.ANY_CHECKPOINT
    steps, rung_count = np.arange(MAX_STEPS), checkpoints.count_rungs(MAX_STEPS)
    peers = history.Peers.create_empty(rung_count, np.float64)
    incumbent = history.Incumbent.create_empty(rung_count, np.float64)
    lengths: list[int] = []
    while sum(lengths) < step_count:
        # With one worker the context is constant during a trial, so one call judges every step.
        context = features.Context(peers, incumbent, rule.value, np.float64(MAX_STEPS))
        losses = curves[len(lengths)].astype(float)
        with np.errstate(all="ignore"):
            summary = checkpoints.summarize_curve(steps + 1.0, losses, steps, rule, np)
            is_pruned = judge_checkpoint(layers, summary, context, np)
        last_step = int(np.argmax(is_pruned | (steps == steps[-1])))
        last = checkpoints.Checkpoint(*(field[last_step] for field in summary))
        curve = checkpoints.resample_to_rungs(summary, steps <= last_step, rung_count, np)
        peers = peers.add_curve(curve, last.resource, 1.0, np)
        incumbent = incumbent.add_result(curve, last, last.best, np)
        lengths.append(last_step + 1)
    return Trials(np.array(lengths), np.equal(lengths, MAX_STEPS))


def flatten_curves(curves: np.ndarray, trials: Trials) -> np.ndarray:
    """Return the values of `curves` at the steps that `trials` ran, in order."""
    return curves[: len(trials.lengths)][np.arange(MAX_STEPS) < trials.lengths[:, None]]


def find_improvements(
    losses: np.ndarray, trials: Trials, definition: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that improve a study's result, and the steps that measured those results.

    Both index `losses`, which has the validation loss of every step of the study.
    """
    ends = np.cumsum(trials.lengths)[trials.is_complete]
    steps = sources = np.arange(len(losses)) if definition == "any" else ends - 1
    if definition == "best":
        bounds = zip(ends - trials.lengths[trials.is_complete], ends, strict=True)
        sources = np.array([start + losses[start:end].argmin() for start, end in bounds], int)
    is_improvement = np.diff(np.fmin.accumulate(losses[sources]), prepend=np.inf) < 0
    return steps[is_improvement], sources[is_improvement]


def expand_improvements(
    positions: Any, values: Any, initial_value: float, grid: np.ndarray
) -> np.ndarray:
    """Return, for each element of `grid`, the value of the last position at or before it."""
    return np.append(initial_value, values)[np.searchsorted(positions, grid, side="right")]


def tune_halving(tasks: list[RecordedTask], seed_count: int) -> dict[str, HalvingSettings]:
    """Return, by definition, the settings of lowest mean log regret from 100 to 1,000 steps."""
    grid, scores = np.arange(100, 1000), np.zeros((len(HALVING_GRID), len(DEFINITIONS)))
    for task, seed in itertools.product(tasks, range(seed_count)):
        curves = task.shuffle(seed, 1000).valid
        log_regrets, worst = task.compute_log_regret(curves), task.compute_log_regret(np.inf)
        for row, settings in zip(scores, HALVING_GRID, strict=True):
            trials = replay_halving(settings, curves, 1000)
            values = flatten_curves(log_regrets, trials)
            for index, definition in enumerate(DEFINITIONS):
                steps, sources = find_improvements(values, trials, definition)
                row[index] += expand_improvements(steps, values[sources], worst, grid).mean()
    best_settings = (HALVING_GRID[index] for index in scores.argmin(axis=0))
    return dict(zip(DEFINITIONS, best_settings, strict=True))
