"""Estimates of the time that fits, trials and refits take."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from jaxhpo_envs.evaluation.fidelity import IterationRule
from jaxhpo_envs.evaluation.fit_specs import FitSpec
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Fit, Measurement, Task, Trial
from jaxhpo_envs.pools import Pool

# The fraction of the time left that is planned for, as a slow refit is stopped and lost.
PLANNED_FRACTION = 0.93
# A trial is deferred, or a model left out, if it would take more than this fraction of the time.
MAX_TRIAL_FRACTION = 0.6
# The fraction of a threaded fit that runs on one thread, however large the table.
_SERIAL_FRACTION = 0.2
# The default timeout is the longer of a time that grows with the table, and a multiple of the
# slowest fit that has finished.
_TIMEOUT_SECONDS, _TIMEOUT_CELLS_PER_SECOND, _TIMEOUT_SLOWEST_FITS = 30.0, 1000, 20


def estimate_static_seconds(problem: Problem, work: float) -> float:
    """Return the single-core seconds of a fit with `Family.work` of `work`, from shapes alone."""
    return problem.family.estimate_fit_seconds(work, *problem.shape)


@dataclass(eq=False)
class CostModel:
    """Starts from each family's static estimate, and scales it to this search's measured fits.

    Attributes:
        refit_cores: The cores for a refit; 0 if there is none.
        n_test_rows: The rows that the final model must predict.
        seconds_per_model: The fixed time to open a fold model and save it.
        min_split_count: The splits that make a trial worth starting; None for all of them.
    """

    problem: Problem
    pool: Pool
    refit_cores: int = 0
    n_test_rows: int = 0
    seconds_per_model: float = 0.0
    min_split_count: int | None = None
    _measured_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _counted_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _slowest_fit_seconds: float = 0.0

    @property
    def split_count(self) -> int:
        """The number of a trial's splits that time is planned for."""
        return self.min_split_count or len(self.problem.splits)

    def count_work(self, spec: FitSpec) -> float:
        """Return the static estimate for one fit. It needs no clock, so a seed fixes it."""
        return estimate_static_seconds(self.problem.models[spec.model].problem, spec.work)

    def add_fit(self, spec: FitSpec, task: Task, fit: Fit) -> None:
        """Fit the estimates to the last checkpoint of `fit`."""
        if fit.error:
            return
        self._slowest_fit_seconds = max(self._slowest_fit_seconds, fit.seconds)
        if task.step.n_rows is None:
            problem = self.problem.models[spec.model].problem
            *_, last = fit.measurements.values()
            self._measured_seconds[spec.model] += _get_single_core_seconds(problem, last)
            self._counted_seconds[spec.model] += self.count_work(spec)

    def estimate_fit_seconds(self, spec: FitSpec) -> float:
        """Return the seconds of one fit of `spec`, on one split and one core."""
        counted = self._counted_seconds.get(spec.model)
        scale = self._measured_seconds[spec.model] / counted if counted else 1.0
        return scale * self.count_work(spec)

    def estimate_next_fit_seconds(self, trial: OpenTrial) -> float:
        """Return the single-core seconds of the latest fit of `trial`, or else an estimate."""
        if not trial.path:
            return self.estimate_fit_seconds(trial.spec)
        problem = self.problem.models[trial.spec.model].problem
        *_, last = trial.fits[len(trial.path) - 1].measurements.values()
        return _get_single_core_seconds(problem, last)

    def estimate_trial_count(self, spec: FitSpec, seconds: float) -> float:
        """Return how many trials of `spec` the pool can run in `seconds`."""
        trial_seconds = self.estimate_fit_seconds(spec) * self.split_count
        return seconds * self.pool.size / trial_seconds

    def estimate_repeat_seconds(self, trial: Trial) -> float:
        """Return the time to fit all splits of `trial` again, with the pool to itself."""
        problem = self.problem.get_model(trial.params).problem
        round_count, remainder = divmod(len(problem.splits), self.pool.size)
        last_round = (
            1 / _get_speedup(problem, self.pool.shared_cores // remainder) if remainder else 0.0
        )
        return _get_mean_fit_seconds(problem, trial) * (round_count + last_round)

    def estimate_refit_seconds(self, trial: Trial | None) -> float:
        """Return the time to refit `trial` on all rows, test it and save it."""
        if trial is None or not self.refit_cores:
            return 0.0
        problem = self.problem.get_model(trial.params).problem
        fit_seconds = _get_mean_fit_seconds(problem, trial) * self._count_fits_per_refit(problem)
        return fit_seconds + self.estimate_closing_seconds(problem, trial.splits[0])

    def estimate_closing_seconds(self, problem: Problem, measurement: Measurement) -> float:
        """Return the time to fetch the fitted model of `measurement`, test it and save it."""
        save_seconds = measurement.model_bytes / problem.family.bytes_per_second
        return save_seconds + measurement.row_seconds * self.n_test_rows + self.seconds_per_model

    def get_time_fraction(self, spec: FitSpec, task: Task, thread_count: int) -> float:
        """Return the fraction of the time left for `task` that lets its trial and refit follow."""
        problem, step = self.problem.models[spec.model].problem, task.step
        waiting_count = max(self.split_count - step.split - 1, 0)
        if task.rule is IterationRule.BEST:
            waiting_count = max(waiting_count - (self.pool.size - 1), 0)
        round_count = 1 + math.ceil(waiting_count / self.pool.size)
        row_fraction = 1.0 if step.n_rows is None else step.n_rows / len(problem.splits[0][0])
        refit_count = _get_speedup(problem, thread_count) * self._count_fits_per_refit(problem)
        return PLANNED_FRACTION * row_fraction / (round_count + refit_count)

    def get_default_timeout(self, spec: FitSpec) -> float:
        """Return the seconds after which a fit of `spec` counts as hanging."""
        table_seconds = _TIMEOUT_SECONDS + self.problem.n_cells / _TIMEOUT_CELLS_PER_SECOND
        timeout = max(table_seconds, _TIMEOUT_SLOWEST_FITS * self._slowest_fit_seconds)
        # A refinement does several times the work of any fit before it.
        return timeout * (_TIMEOUT_SLOWEST_FITS if spec.fidelity.rule is IterationRule.BEST else 1)

    def _count_fits_per_refit(self, problem: Problem) -> float:
        row_ratio = problem.n_rows / fmean(len(train) for train, _ in problem.splits)
        work = row_ratio**problem.family.time_exponent
        return work / _get_speedup(problem, self.refit_cores) if self.refit_cores else 0.0


def _get_mean_fit_seconds(problem: Problem, trial: Trial) -> float:
    return fmean(
        split.cpu_fit_seconds or _get_single_core_seconds(problem, split) for split in trial.splits
    )


def _get_single_core_seconds(problem: Problem, measurement: Measurement) -> float:
    seconds = measurement.fit_seconds + measurement.score_seconds
    return seconds * _get_speedup(problem, measurement.threads)


def _get_speedup(problem: Problem, thread_count: int) -> float:
    """By Amdahl's law. Starting the threads is a larger fraction of the work on a small table."""
    overhead = 1 / (1 + problem.n_cells / problem.family.cells_per_thread)
    serial = _SERIAL_FRACTION + (1 - _SERIAL_FRACTION) * overhead
    return 1 / (serial + (1 - serial) / max(1, min(thread_count, problem.useful_threads)))
