"""A local pool with one more process, which owns the GPU and trains many fits together.

Each of its slots is a worker that runs the ordinary `Fitter`, in a thread. A fit that does not
succeed there is repeated by a CPU worker, whose result stands.
"""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.fitter import Fitter
from jaxhpo_envs.evaluation.memory import get_memory_limit
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.open_trial import OpenTrial
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Fit, Task, TrialKind
from jaxhpo_envs.evaluation.scheduler import RunnableFit
from jaxhpo_envs.families.stages import Cache
from jaxhpo_envs.pools import Control, Worker, WorkerGone, WorkerLost, child, local
from jaxhpo_envs.pools.jobs import pack_job, write_job_file
from jaxhpo_envs.pools.shared import ThreadWorker, start_thread_workers

PLATFORM = "gpu"
SLOT_COUNT = 32
# A search whose models are all batched is planned as if it had at least this many workers.
_MIN_PLANNED_WORKERS = 16
# For each of loading JAX, loading the job, and compiling a model's programs.
_STARTUP_TIMEOUT_SECONDS = 600.0
_MAX_WARM_UP_SPLITS = 10
_CACHE_MEMORY_FRACTION = 1 / 8
# The thread that feeds the GPU waits this long for the GIL, while the slots score checkpoints.
_SWITCH_INTERVAL_SECONDS = 2e-4


class GpuPool:
    """`core_count` CPU workers and a GPU process, for one search of `problem`.

    The condition that is passed to `start_gpu` guards the methods that route fits.

    Attributes:
        slots: The workers of the GPU process.
        idle_slot_lock: Held by the one idle slot that waits for a fit.
        fit_count: The fits that have succeeded on the GPU.
        fallback_reason: The first failure that sent a fit, or all of a model, to the CPU.
    """

    def __init__(self, problem: Problem, core_count: int) -> None:
        models = get_batched_models(problem)
        self._cpu_pool = local.LocalPool(core_count)
        self.shared_cores = self._cpu_pool.shared_cores
        is_all_batched = len(models) == len(problem.models)
        self.size = max(core_count, _MIN_PLANNED_WORKERS if is_all_batched else 1)
        workers = start_thread_workers("gpu", SLOT_COUNT + len(models))
        self.slots = workers[:SLOT_COUNT]
        self._startup_workers = dict(zip(models, workers[SLOT_COUNT:], strict=True))
        self._startup_control = Control(self.shared_cores)
        self._threads: list[threading.Thread] = []
        self._starting_models, self._ready_models = set(models), set[str]()
        self._rejected_fits: set[tuple[Hashable, Step]] = set()
        self.idle_slot_lock = threading.Lock()
        self.fit_count = 0
        self.fallback_reason: str | None = None

    def find_gpu_error(self) -> str | None:
        """Initialize JAX in the GPU process, and return why it has no GPU, or None if it has."""
        environment = local.get_worker_environment() | {"PJRT_NPROC": str(self.shared_cores)}
        # The command line restricts its own process to the CPU.
        environment.pop("JAX_PLATFORMS", None)
        try:
            self._call_at_startup(self.slots[0], _select_device, environment, PLATFORM)
        except (JaxhpoError, WorkerLost, WorkerGone) as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def acquire_workers(
        self,
        job: Fitter,
        on_worker: Callable[[Worker], None],
        on_error: Callable[[Exception], None],
    ) -> Iterator[None]:
        """Acquire the CPU workers. The GPU process exits with the context."""
        with (
            write_job_file(pack_job(job)) as path,
            local.acquire_workers(self._cpu_pool.size, path) as workers,
        ):
            self._job_context = local.create_job_context(path)
            try:
                for worker in workers:
                    on_worker(worker)
                yield
            finally:
                self.close()

    def start_gpu(
        self, models: ModelSet, condition: threading.Condition, on_slot: Callable[[Worker], None]
    ) -> None:
        """Load the acquired job, and compile for `models`, in the background.

        `on_slot` is called with each slot, and `condition` is notified when the routing changes.
        """
        tasks = {name: _create_warm_up_tasks(models, name) for name in self._startup_workers}

        def warm_up_model(name: str) -> None:
            worker, error = self._startup_workers[name], None
            try:
                error = self._call_at_startup(worker, _run_warm_up_tasks, tasks[name])
            except (WorkerLost, WorkerGone) as lost:
                error = f"The GPU process was lost: {lost}."
            with condition:
                if error:
                    self._record_fallback(error)
                elif name in self._starting_models:
                    self._ready_models.add(name)
                self._starting_models.discard(name)
                condition.notify_all()

        def load_job() -> None:
            try:
                if error := self.find_gpu_error():
                    raise JaxhpoError(error)
                self._call_at_startup(self.slots[0], _load_job, self._job_context)
                self._call_at_startup(self.slots[0], _enable_batching)
            except Exception as error:
                with condition:
                    self.disable_gpu(error)
                    condition.notify_all()
                return
            for slot in self.slots:
                on_slot(slot)
            with ThreadPoolExecutor() as executor:
                executor.map(warm_up_model, self._startup_workers)

        self._threads.append(threading.Thread(target=load_job, daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        """Stop the GPU process, which frees its memory. No slot may have a running call."""
        self._startup_control.cancel()
        for thread in self._threads:
            thread.join()
        for worker in (*self.slots, *self._startup_workers.values()):
            worker.stop_process()

    def select_fits(
        self, fits: list[RunnableFit], is_gpu_slot: bool, is_seeded: bool
    ) -> list[RunnableFit]:
        """Return those of `fits` that a GPU slot, or else a CPU worker, may start.

        Unless `is_seeded`, CPU workers also take a model's fits while its programs compile.
        """
        waits = is_seeded and not is_gpu_slot
        models = self._ready_models | (self._starting_models if waits else set())

        def is_for_gpu(trial: OpenTrial, step: Step) -> bool:
            # Each sample of the rows would need a program of its own.
            if trial.kind is TrialKind.SAMPLE or step.n_rows is not None:
                return False
            is_rejected = (trial.spec.model_key, step) in self._rejected_fits
            return trial.spec.model in models and not is_rejected

        return [fit for fit in fits if is_for_gpu(fit.trial, fit.step) == is_gpu_slot]

    def accept_fit(self, trial: OpenTrial, step: Step, fit: Fit) -> Fit | None:
        """Return a slot's `fit` of `step`, or None if it failed and is left to the CPU workers."""
        if fit.error:
            self._rejected_fits.add((trial.spec.model_key, step))
            # A space can have values that the trainers reject, which is no reason to warn.
            if not isinstance(fit.exception, JaxhpoError):
                self._record_fallback(fit.error)
            return None
        self.fit_count += 1
        return fit

    def disable_gpu(self, error: Exception) -> None:
        """Leave all further fits to the CPU workers, because of `error`."""
        self._record_fallback(f"The GPU process is unavailable: {error}")
        self._starting_models.clear()
        self._ready_models.clear()

    def _record_fallback(self, reason: str) -> None:
        if not self._startup_control.is_cancelled:
            self.fallback_reason = self.fallback_reason or reason

    def _call_at_startup[Result](
        self, worker: ThreadWorker, function: Callable[..., Result], *args: object
    ) -> Result:
        timeout, control = _STARTUP_TIMEOUT_SECONDS, self._startup_control
        return worker.call(function, *args, timeout=timeout, control=control)


def get_batched_models(problem: Problem) -> list[str]:
    """Return the names of the models in `problem` whose families have a batched trainer."""
    models = problem.models.items()
    return [name for name, model in models if model.problem.family.supports_batching]


def _select_device(job: None, control: Control, environment: dict[str, str], platform: str) -> None:
    child.set_environment(environment)
    import jax

    from jaxhpo_envs.network.devices import find_device

    jax.config.update("jax_default_device", find_device(platform))


def _load_job(job: None, control: Control, context: child.JobContext) -> None:
    child.load_job(context)


def _enable_batching(fitter: Fitter, control: Control) -> None:
    # The filters are global, so concurrent fits must not restore different ones.
    warnings.simplefilter("ignore")
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    fitter.is_batched = True
    fitter.cache = Cache(int(_CACHE_MEMORY_FRACTION * get_memory_limit()))


def _create_warm_up_tasks(models: ModelSet, name: str) -> list[Task]:
    """Return minimal fits of the model `name` on each split, with its own and its start values."""
    factory = models.factories[name]
    family, start = factory.family, factory.space.start()
    overrides = {factory.prefix + key: value for key, value in family.warm_up_params.items()}
    configurations = [{}, *([] if start is None else [factory.space.decode(start)])]
    iterations = (1,) if family.size_param else ()
    return [
        Task(spec.params, Step(split), iterations, preprocessing_key=spec.preprocessing_key)
        for spec in (factory.create_spec(params | overrides) for params in configurations)
        for split in range(min(len(models.problem.splits), _MAX_WARM_UP_SPLITS))
    ]


def _run_warm_up_tasks(fitter: Fitter, control: Control, tasks: list[Task]) -> str | None:
    """Run `tasks` concurrently. Return the first error if all fail, and otherwise None."""
    with ThreadPoolExecutor(len(tasks)) as executor:
        errors = list(executor.map(lambda task: fitter.run(control, task).error, tasks))
    return errors[0] if all(errors) else None
