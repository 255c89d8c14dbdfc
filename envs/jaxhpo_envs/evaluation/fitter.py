"""Runs one fit inside a worker."""

import contextlib
import copy
import math
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import joblib
import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.fidelity import IterationRule, Step
from jaxhpo_envs.evaluation.iterations import CurveRecorder, get_fixed_checkpoints, stop_in_time
from jaxhpo_envs.evaluation.memory import get_memory_limit
from jaxhpo_envs.evaluation.model_cache import FoldModel
from jaxhpo_envs.evaluation.models import (
    clone_with_params,
    find_final_estimator,
    fit_estimator,
    route_weights,
)
from jaxhpo_envs.evaluation.preparation import (
    PreparedFold,
    can_split_pipeline,
    prepare_fold,
)
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Checkpoint, Fit, Measurement, Task
from jaxhpo_envs.evaluation.stage_scorer import StageScorer
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.predictions import PredictedValues
from jaxhpo_envs.families.stages import Cache, Request, Stage
from jaxhpo_envs.families.threads import set_openmp_limit
from jaxhpo_envs.pools import Cancelled, Control
from jaxhpo_envs.pools.child import copy_picklable_error
from jaxhpo_envs.pools.results import SerializedResult
from jaxhpo_envs.preprocessing.targets import TargetUnit

_MAX_CACHE_BYTES = 4 << 30


@dataclass
class Fitter:
    """A worker's job: the problem, and the work on it that the worker has cached.

    Attributes:
        expects_reuse: Whether fits are likely that differ only in their family's `reuse_param`.
        returns_predictions: A fit returns its predictions for the validation rows.
        max_model_bytes: The largest model that a fit returns.
        model_directory: Where it puts that model, if the search is on the same machine.
        calibrates_margins: Margins are scored as the calibrated probabilities that they give.
        is_batched: As in `Request`. A fit that cannot be batched then fails.
    """

    problem: Problem
    expects_reuse: bool = False
    returns_predictions: bool = False
    max_model_bytes: int = 0
    model_directory: str | None = None
    cache_bytes: int | None = None
    calibrates_margins: bool = False
    is_batched: bool = False

    @cached_property
    def cache(self) -> Cache:
        """Sized where it runs: a worker for each core may use a quarter of the memory in all."""
        byte_count = get_memory_limit() // (4 * joblib.cpu_count())
        return Cache(self.cache_bytes or min(_MAX_CACHE_BYTES, byte_count))

    def run(self, control: Control, task: Task) -> Fit:
        """Fit and score `task`. Any failure is returned, as a trial's failure is no error."""
        started, cpu_started = time.perf_counter(), time.process_time()
        checkpoints: list[Checkpoint] = []
        try:
            with warnings.catch_warnings(action="ignore"), self.problem.use_library_settings():
                model = self.problem.get_model(task.params)
                fitter = replace(self, problem=model.problem)
                fitter.cache = self.cache
                task = replace(task, params=model.to_estimator_params(task.params))
                fit = fitter._fit(control, task, checkpoints)
        except Cancelled:
            raise
        except BaseException as error:
            cause = f"{type(error).__name__}: {_remove_stack_trace(str(error))}"
            fit = Fit({}, 0.0, cause, exception=copy_picklable_error(error))
        finally:
            set_openmp_limit(1)
        fit.checkpoints, fit.seconds = checkpoints, time.perf_counter() - started
        fit.cpu_seconds = time.process_time() - cpu_started
        return fit

    def _fit(self, control: Control, task: Task, checkpoints: list[Checkpoint]) -> Fit:
        problem, model = self.problem, clone_with_params(self.problem.estimator, task.params)
        last = model.steps[-1][1] if can_split_pipeline(model, problem.fit_params) else model
        key: tuple = task.step, task.preprocessing_key if last is not model else None
        if problem.score_params is not None and problem.fit_params:
            # A last step that is itself searched may ask for other metadata.
            key += (str(get_routing_for_object(last)),)

        def prepare_rows() -> tuple[PreparedFold, int]:
            prepared = prepare_fold(problem, key, model, task.step)
            return prepared, 2 * prepared.fold.n_bytes

        prepared = self.cache.get_or_create(key, prepare_rows)
        reuse = (key, task.reuse_key), self.expects_reuse, self.cache
        model_bytes = self.max_model_bytes if task.min_score_to_cache < math.inf else 0
        request = Request(
            prepared.fold, task.iterations, *reuse, control, model_bytes, self.is_batched
        )
        scorer = StageScorer(problem, prepared, self.returns_predictions, self.calibrates_margins)
        stages, iterations = self._create_shared_stages(last, scorer, task, request, checkpoints)
        is_plain = stages is None
        if is_plain and self.is_batched:
            raise JaxhpoError("These settings need the estimator's own fit method.")
        measurements: dict[int | None, Measurement] = {}
        for stage in stages or [self._fit_plain_stage(last, prepared, iterations)]:
            thread_count = None if is_plain else control.threads
            measurements[stage.size] = scorer.measure_stage(stage, thread_count)
        if self.is_batched:
            measurements = _add_cpu_estimates(measurements, problem, last)
        fit = Fit(measurements, 0.0, predictions=scorer.predictions)
        best_score = max(measurement.value for measurement in measurements.values())
        if best_score >= task.min_score_to_cache:
            fit.model = self._serialize_model(stage, prepared, is_plain)
        if fit.model and is_plain:
            measurements[iterations] = replace(
                measurements[iterations], model_bytes=fit.model.n_bytes
            )
        return fit

    def _create_shared_stages(
        self,
        last: Any,
        scorer: StageScorer,
        task: Task,
        request: Request,
        checkpoints: list[Checkpoint],
    ) -> tuple[Iterable[Stage] | None, int | None]:
        """Return the stages to score, or else None and the iterations of a plain fit.

        A scorer that needs a real model gets a plain fit, at the iterations that shared work chose.
        The stages add to `checkpoints` as they are consumed.
        """
        is_standard, is_fixed = self.problem.scores_predictions, task.rule is IterationRule.FIXED
        prepared, measured = scorer.prepared, set(task.iterations)
        if task.fixed_iterations:
            measured = get_fixed_checkpoints(task.fixed_iterations)
            request = replace(request, sizes=sorted({*task.iterations, *measured}))
        stages: Iterable[Stage] | None = None
        if is_standard or not is_fixed:
            stages = _create_family_stages(last, prepared, request)
        if stages is None:
            return None, task.fixed_iterations
        is_scored = is_standard and task.step == Step(0)
        compute_score = scorer.score_checkpoint if is_scored else lambda stage: None
        recorder = CurveRecorder(
            request.control, *scorer.get_loss_targets(), checkpoints, compute_score
        )
        stages = recorder.record(stages, skipped=set(task.iterations) - measured)
        if is_fixed:
            requested = (stage for stage in stages if stage.size in (None, *task.iterations))
            return requested, task.fixed_iterations
        stages = stop_in_time(stages, task.iterations, task.seconds - prepared.seconds)
        if task.rule is IterationRule.BEST:
            return stages, None
        iterations: int | None = task.iterations[-1]
        if get_estimator_family(last).supports_early_stopping:
            stages, iterations = recorder.stop_at_stall(stages)
        elif is_standard or task.seconds < math.inf:
            stages = deque(stages, maxlen=1)
            iterations = stages[0].size
        return stages if is_standard else None, iterations

    def _serialize_model(
        self, stage: Stage, prepared: PreparedFold, is_plain: bool
    ) -> SerializedResult | None:
        """Return None for a model that is too large, or cannot be pickled."""
        with contextlib.suppress(Exception):
            if built := stage.build():
                steps = prepared.preprocessor.steps if prepared.preprocessor else []
                name = self.problem.estimator.steps[-1][0] if steps else ""
                classes = None if self.problem.classes is None else np.unique(prepared.fold.y)
                detached = None if is_plain else built[1]
                target = prepared.unit, prepared.target_transform
                model = FoldModel(steps, name, built[0], detached, classes, *target)
                serialized = SerializedResult(model, self.model_directory)
                if serialized.n_bytes <= self.max_model_bytes:
                    return serialized
                serialized.discard()
        return None

    def _fit_plain_stage(self, last: Any, prepared: PreparedFold, size: int | None) -> Stage:
        started = time.perf_counter()
        fold, core = prepared.fold, find_final_estimator(last)[1]
        if size is not None:
            core.set_params(**{str(get_estimator_family(core).size_param): size})
        fit_params = prepared.fit_params | route_weights(last, fold.weights)
        # One thread, as a plain fit could not give others back when their cores are needed.
        X, y = copy.deepcopy((fold.X, fold.y))
        model = fitted = fit_estimator(last, X, y, fit_params, 1, self.problem.rescales)
        inputs = fold.inputs
        if prepared.preprocessor is not None and not self.problem.scores_predictions:
            model = Pipeline(
                [*prepared.preprocessor.steps, (self.problem.estimator.steps[-1][0], model)]
            )
            inputs = [rows.X for rows in prepared.scored_rows]
        inputs = copy.deepcopy(inputs)
        seconds = time.perf_counter() - started
        return Stage(size, [model] * len(inputs), inputs, seconds, lambda: (fitted, b""))


def _create_family_stages(
    last: Any, prepared: PreparedFold, request: Request
) -> Iterator[Stage] | None:
    prefix, core = find_final_estimator(last)
    family = get_estimator_family(core)
    is_reachable = not prefix or (prefix == "regressor__" and family.needs_scaled_target)
    # Weights that were routed to the model itself are as good as any.
    is_plain_call = prepared.fit_params.keys() <= (set() if prefix else {"sample_weight"})
    if not (is_reachable and is_plain_call and family.safe_params) or np.ndim(request.fold.y) != 1:
        return None
    if not family.supports_params(core, core.get_params(deep=False)):
        return None
    fold = request.fold
    weights = prepared.fit_params.get("sample_weight", fold.weights)
    fold = replace(fold, y=np.asarray(fold.y), weights=weights)
    if (unit := prepared.unit) is None:
        return family.stages(last, replace(request, fold=fold))
    stages = family.stages(last, replace(request, fold=replace(fold, y=unit.apply(fold.y))))
    return stages and (_restore_unit(stage, unit) for stage in stages)


def _restore_unit(stage: Stage, unit: TargetUnit) -> Stage:
    """The stage, predicting in the user's unit."""
    pairs = zip(stage.models, stage.inputs, strict=True)
    models = [PredictedValues(unit.restore(model.predict(X))) for model, X in pairs]
    return replace(stage, models=models)


def _add_cpu_estimates(
    measurements: dict[int | None, Measurement], problem: Problem, model: Any
) -> dict[int | None, Measurement]:
    """Return the `measurements` of a batched fit of `model`, each with its `cpu_fit_seconds`."""
    family, params = problem.family, find_final_estimator(model)[1].get_params(deep=False)

    def estimate_seconds(size: int | None) -> float:
        work = family.work(params | {str(family.size_param): size})
        return family.estimate_fit_seconds(work, *problem.shape)

    return {
        size: replace(measurement, cpu_fit_seconds=estimate_seconds(size))
        for size, measurement in measurements.items()
    }


def _remove_stack_trace(message: str) -> str:
    """XGBoost appends its native stack to every message."""
    return message.partition("Stack trace:")[0].strip()
