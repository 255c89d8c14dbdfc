"""Keeps a pool's workers busy with a scheduler's fits, and gives idle cores to them as threads."""

import contextlib
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.budget import Clock
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.gpu_pool import GpuPool
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.records import Checkpoint, Fit, Job, Task
from jaxhpo_envs.evaluation.scheduler import RunnableFit, Scheduler
from jaxhpo_envs.pools import Control, Pool, Worker, WorkerGone, WorkerLost, WorkerTimeout

# An upload to a remote worker cannot be cancelled, and is waited for only this long.
_SHUTDOWN_SECONDS = 1.0


class _RunningFit(NamedTuple):
    trial: OpenTrial
    control: Control
    is_on_gpu: bool


class Dispatcher:
    """Has a thread for each worker, which takes the next fit as soon as the worker is free.

    Args:
        create_task: Returns the task and its timeout for a trial, a step and a thread count.
        on_fit: Gets each job that has finished, with the trial that started it.

    Attributes:
        condition: Guards the scheduler and both callbacks, and is notified of each change.
        error: Why the workers cannot go on.
        uses_threads: Whether a fit of any model can take idle cores.
        fit_count: The number of fits that have started.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        models: ModelSet,
        pool: Pool,
        clock: Clock,
        create_task: Callable[[OpenTrial, Step, int], tuple[Task, float]],
        on_fit: Callable[[OpenTrial, Job], None],
    ) -> None:
        self._scheduler, self._models, self._pool, self._clock = scheduler, models, pool, clock
        self._create_task, self._on_fit = create_task, on_fit
        self._gpu_pool = pool if isinstance(pool, GpuPool) else None
        factories = models.factories
        self.uses_threads = any(
            factory.family.supports_thread_changes for factory in factories.values()
        )
        self._max_threads = max(
            factory.model.problem.useful_threads if factory.family.supports_thread_changes else 1
            for factory in factories.values()
        )
        self._startup_seconds = {
            name: factory.family.startup_seconds
            for name, factory in factories.items()
            if factory.family.startup_seconds
        }
        # For each worker, the models with a start-up time that it has run.
        self._started_models: dict[str, set[str]] = defaultdict(set)
        self.condition = threading.Condition()
        self.error: Exception | None = None
        self.fit_count = 0
        self._threads: list[threading.Thread] = []
        self._running: dict[Job, _RunningFit] = {}
        self._shutdown = Control()
        self._is_closed = False
        self._first_fit_time, self._counted_until, self._busy_seconds = math.nan, 0.0, 0.0

    @contextlib.contextmanager
    def run_workers(self, fitter: Fitter) -> Iterator[None]:
        with self._pool.acquire_workers(fitter, self._add_worker, self._set_error):
            try:
                if self._gpu_pool:
                    self._gpu_pool.start_gpu(self._models, self.condition, self._add_worker)
                yield
            finally:
                with self.condition:
                    self._shutdown.cancel()
                    self.cancel_fits(lambda trial: True)
                    self.condition.notify_all()
                deadline = time.monotonic() + _SHUTDOWN_SECONDS
                for thread in self._threads:
                    thread.join(None if self._pool.shared_cores else deadline - time.monotonic())
                with self.condition:
                    self._is_closed = True

    def cancel_fits(self, predicate: Callable[[OpenTrial], bool]) -> None:
        """Cancel the running fits that were started by trials for which `predicate` holds."""
        for trial, control, _ in self._running.values():
            if predicate(trial):
                control.cancel()

    def get_worker_use(self) -> float:
        """Return the fraction of the CPU workers' time since the first fit that fits have used."""
        with self.condition:
            self._count_busy_time()
            available = (self._counted_until - self._first_fit_time) * self._pool.size
            return self._busy_seconds / available if available > 0 else 0.0

    def _count_busy_time(self) -> None:
        now = self._clock()
        thread_count = sum(control.threads for control in self._get_cpu_controls())
        self._busy_seconds += thread_count * (now - self._counted_until)
        self._counted_until = now

    def _get_cpu_controls(self) -> list[Control]:
        return [running.control for running in self._running.values() if not running.is_on_gpu]

    def _get_gpu_pool(self, worker: Worker) -> GpuPool | None:
        """Return the pool if `worker` is one of its GPU slots."""
        return self._gpu_pool if self._gpu_pool and worker in self._gpu_pool.slots else None

    def _add_worker(self, worker: Worker) -> None:
        with self.condition:
            if not self._shutdown.is_cancelled:
                thread = threading.Thread(target=self._serve_worker, args=[worker], daemon=True)
                self._threads.append(thread)
                thread.start()

    def _set_error(self, error: Exception) -> None:
        with self.condition:
            self.error = self.error or error
            self.condition.notify_all()

    def _serve_worker(self, worker: Worker) -> None:
        cached_key: Hashable = None
        gpu_pool = self._get_gpu_pool(worker)
        # Slots are interchangeable, so only one idle slot needs to wake up for each change.
        idle_lock = gpu_pool.idle_slot_lock if gpu_pool else threading.Lock()
        try:
            while not self._shutdown.is_cancelled:
                worker.prepare(self._shutdown)
                with idle_lock, self.condition:
                    while (started := self._start_job(worker, cached_key)) is None:
                        if self._shutdown.is_cancelled:
                            return
                        self.condition.wait()
                job, timeout = started
                cached_key = job.task.reuse_key, job.task.step
                self._run_job(worker, job, timeout)
        except WorkerGone as error:
            with self.condition:
                if gpu_pool:
                    gpu_pool.disable_gpu(error)
                self._started_models.pop(worker.name, None)
                self.condition.notify_all()
        except BaseException as error:
            if not self._shutdown.is_cancelled:
                load_error = JaxhpoError(f"A worker could not load the job: {error!r}")
                self._set_error(error if isinstance(error, JaxhpoError) else load_error)

    def _start_job(self, worker: Worker, cached_key: Hashable) -> tuple[Job, float] | None:
        """Start the next fit, preferring one that can reuse what `worker` has for `cached_key`."""
        fits = [] if self._shutdown.is_cancelled else list(self._scheduler.get_runnable_fits())
        is_on_gpu = self._get_gpu_pool(worker) is not None
        if self._gpu_pool:
            fits = self._gpu_pool.select_fits(fits, is_on_gpu, self._scheduler.is_seeded)
        thread_counts: Iterator[int] = itertools.repeat(1)
        if not is_on_gpu:
            fits = self._select_for_worker(worker, fits)
            thread_counts = self._distribute_cores(len(fits))
        if not fits:
            return None
        reusing = (
            fit
            for fit in fits
            if fit.is_needed and (fit.trial.spec.reuse_key, fit.step) == cached_key
        )
        trial, step, _ = next(reusing, fits[0])
        if not is_on_gpu and trial.spec.model in self._startup_seconds:
            self._started_models[worker.name].add(trial.spec.model)
        control = Control(next(thread_counts))
        task, timeout = self._create_task(trial, step, control.threads)
        job = Job(task, None, worker.name, self._clock())
        self._scheduler.add_job(trial, job)
        self._running[job] = _RunningFit(trial, control, is_on_gpu)
        self.fit_count += 1
        if self.fit_count == 1:
            self._first_fit_time = job.started
        return job, timeout

    def _select_for_worker(self, worker: Worker, fits: list[RunnableFit]) -> list[RunnableFit]:
        """A model stays with the workers that have started it, until it has work for one more."""
        started, selected = self._started_models[worker.name], fits
        for model, seconds in self._startup_seconds.items():
            worker_count = sum(model in models for models in self._started_models.values())
            work = sum(fit.trial.work for fit in fits if fit.trial.spec.model == model)
            # A further worker at best halves the work, which must repay its start-up.
            if model not in started and work / 2 < seconds * worker_count:
                selected = [fit for fit in selected if fit.trial.spec.model != model]
        if not selected and len({fit.trial for fit in fits}) > 1:
            # Starting up beats idling, and delays only the trial that would end last anyway.
            return [fit for fit in fits if fit.is_needed][-1:]
        return sorted(selected, key=lambda f: not (f.is_needed and f.trial.spec.model in started))

    def _distribute_cores(self, waiting_count: int) -> Iterator[int]:
        """Spread the cores over the running fits, and return the thread counts of waiting ones.

        No core is reserved: a fit releases a thread as soon as another fit needs it.
        """
        self._count_busy_time()
        controls = [control for control in self._get_cpu_controls() if not control.is_cancelled]
        fit_count = len(controls) + waiting_count
        quotient, remainder = divmod(self._pool.shared_cores, max(fit_count, 1))
        thread_counts = (
            min(max(quotient + (index < remainder), 1), self._max_threads)
            for index in range(fit_count)
        )
        for control in controls:
            control.threads = next(thread_counts)
        return thread_counts

    def _run_job(self, worker: Worker, job: Job, timeout: float) -> None:
        def set_checkpoints(checkpoints: Sequence[Checkpoint]) -> None:
            with self.condition:
                job.checkpoints = checkpoints
                for other in self._scheduler.get_sharing_trials(trial):
                    other.update()
                self.condition.notify_all()

        trial, control, _ = self._running[job]
        control.on_report, fit = set_checkpoints, None
        try:
            fit = worker.call(Fitter.run, job.task, timeout=timeout, control=control)
        except WorkerLost as error:
            if not control.is_cancelled:
                seconds, timed_out = self._clock() - job.started, isinstance(error, WorkerTimeout)
                fit = Fit({}, seconds, f"The fit was lost: {error}", timed_out)
        finally:
            with self.condition:
                self._count_busy_time()
                del self._running[job]
                self.condition.notify_all()
                if fit and (gpu_pool := self._get_gpu_pool(worker)):
                    fit = gpu_pool.accept_fit(trial, job.task.step, fit)
                job.fit, job.checkpoints = fit, ()
                if fit is None:
                    self._scheduler.remove_job(trial, job)
                elif not self._is_closed:
                    self._on_fit(trial, job)
