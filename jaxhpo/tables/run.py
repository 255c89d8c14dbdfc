"""The `run` command: tune on a table, save the final model, and score it on the test rows."""

import contextlib
import dataclasses
import json
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.ensemble.decision import Decision
from jaxhpo.ensemble.final_model import FALLBACKS, EnsembleSpec, FinalModel, get_spec_type
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.progress import Progress
from jaxhpo.search.run import run_search
from jaxhpo.storage.database import MODEL_FILE, Study
from jaxhpo.storage.model_file import save_model
from jaxhpo.storage.store import StudyStore, read_predictions
from jaxhpo.storage.stored_search import record_result
from jaxhpo.storage.table_model import TableModel
from jaxhpo.tables.drift import compute_profile
from jaxhpo.tables.importance import compute_permutation_importance
from jaxhpo.tables.result import describe_result, describe_test, get_test_targets, score_on_test
from jaxhpo.tables.stored_model import StoredModel
from jaxhpo.tables.study_table import build_from_settings
from jaxhpo.tables.summary import describe_task
from jaxhpo.tables.target import describe_target
from jaxhpo.tables.task import TEST_FRACTION, TableTask
from jaxhpo.tables.task_types import load_task
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.gpu import limit_gpu_workers, select_fit_device
from jaxhpo_envs.evaluation.limits import require_memory
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.refitting import Refit
from jaxhpo_envs.pools import Pool

# The time reserved for saving the model and exiting the process.
_SHUTDOWN_SECONDS = 0.3
# Column importance may take the longer of these: seconds, and a fraction of the elapsed time.
_IMPORTANCE_SECONDS, _IMPORTANCE_FRACTION = 0.3, 0.03

_logger = logging.getLogger(__name__)


class _FittedModel(NamedTuple):
    """A model of the tuning rows, with its description and the spec to fit it again."""

    refit: Refit
    decision: Decision
    report: dict[str, Any]
    spec: EnsembleSpec


def run_study(
    study: Study, pool: Pool, cores: int, fit_device: str, start_time: float
) -> dict[str, Any]:
    """Run `study` to completion, and return the report that `--json` prints.

    For a finished study, only the model is fitted again.

    Args:
        cores: The local core count, for the refit.
        fit_device: As in `select_fit_device`.
        start_time: The `time.monotonic()` value from which the time budget counts.
    """
    task = load_task(study)
    for line in describe_task(task):
        _logger.info(line)
    _logger.info("The study is in %s", study.directory)
    # The search and its workers never receive the test rows.
    problem, dataset = task.create_search_problem(), task.dataset
    for line in describe_target(problem):
        _logger.info(line)
    local_worker_count = pool.size if pool.shared_cores else 0
    problem, pool = select_fit_device(problem, pool, fit_device)
    local_worker_count = limit_gpu_workers(problem, local_worker_count)
    require_memory(task.family, dataset.X, local_worker_count)
    config = _create_config(task, pool, cores, start_time)
    if study.get_metadata("profile") is None:
        study.set_metadata(
            profile=compute_profile(dataset.X, task.tuning_rows), labels=dataset.label_texts
        )
    if study.get_metadata("is_finished"):
        config = dataclasses.replace(config, time_budget=None)
        fitted = _rebuild_model(study, task, problem, cores)
    else:
        store = StudyStore(study, task.space, start_time)
        stored = StoredModel.load(study, task.extract_reusable_models)
        # With no time budget, a search resumed after Ctrl-C ends as an uninterrupted one would.
        if stored and stored.result["stop_reason"] == "interrupted" and not config.time_budget:
            stored = None
        fitted, final = _search_and_refit(store, task, problem, config, stored)
        if stored and stored.is_better(fitted.report, final.result.best.is_complete):
            _logger.info(
                "No new model validated better than the study's saved model, so that one stays."
            )
            record_result(store, final.result, stored.search_outcome)
            return _record_report(study, stored.update_result(fitted.report), start_time)
        if final.note:
            _logger.info(final.note)
        record_result(store, final.result)

    report, decision = fitted.report, fitted.decision
    model = tested_model = _to_table_model(task, problem, fitted.refit, decision)
    outputs = model.apply_decision(fitted.refit.outputs)
    report |= describe_test(task, model, outputs)
    report["predict_seconds"] = fitted.refit.predict_seconds / len(task.test_rows)
    rows = task.tuning_rows[problem.refit_rows]
    if task.settings["refit_all"]:
        full_problem = task.create_refit_all_problem(problem)
        with _wrap_refit_errors():
            refit = fitted.spec.refit_model(full_problem, cores, config.refit_deadline)
        if refit is None:
            _logger.info(
                "There was no time for --refit-all, so the model that was tested is saved."
            )
        else:
            model = _to_table_model(task, full_problem, refit, decision)
            rows = dataset.duplicates.order[full_problem.refit_rows]
    save_model(model, study.directory)
    study.write_arrays("truth", get_test_targets(task))
    study.write_arrays("tuned", dict(outputs))
    study.write_arrays("fitted_rows", {"indices": rows.astype(np.int32)})
    report["model_bytes"] = (study.directory / MODEL_FILE).stat().st_size
    report["predict_ms"] = round(task.row_timer.measure_ms(model.estimator), 2)
    report["max_predict_ms"] = config.max_predict_ms
    residuals = tested_model.residuals and dataclasses.asdict(tested_model.residuals)
    _record_report(study, report, start_time, residuals=residuals, importance=None)
    deadline = _get_optional_deadline(report, config)
    importance = _measure_importance(task, tested_model, report, start_time, deadline)
    return _record_report(study, report, start_time, importance=importance)


def _create_config(task: TableTask, pool: Pool, cores: int, start_time: float) -> SearchConfig:
    return build_from_settings(
        SearchConfig,
        task.settings,
        pool=pool,
        started=start_time,
        n_test_rows=len(task.test_rows),
        allows_constant=True,
        warm_design=task.warm_design,
        refit_cores=cores,
        extra_refit_count=task.settings["refit_all"] / (1 - TEST_FRACTION),
        closing_seconds=_SHUTDOWN_SECONDS,
    )


def _search_and_refit(
    store: StudyStore,
    task: TableTask,
    problem: Problem,
    config: SearchConfig,
    stored: StoredModel | None,
) -> tuple[_FittedModel, FinalModel]:
    study, finalizer = store.study, task.create_finalizer(problem, config, stored)

    def load_predictions(trial: Trial) -> dict[int, np.ndarray]:
        return read_predictions(study, trial.number if trial.kind.is_counted else None)

    with Progress(config) as progress:
        result = run_search(problem, task.space, config, finalizer, progress, store)
    if failures := [trial for trial in result.trials if trial.has_failed]:
        _logger.info("%d trials failed. The first: %s", len(failures), failures[0].error)
    # The process may be killed during the refit. A saved model's outcome is not overwritten yet.
    if not (study.directory / MODEL_FILE).exists():
        record_result(store, result)
    with _wrap_refit_errors():
        final = finalizer.build_model(result, task.test_features)
    report = describe_result(task, final)
    deadline = _get_optional_deadline(report, config)
    decision = final.spec.choose_decision(
        final.result, load_predictions, _load_residuals(study), config.refit_cores, deadline
    )
    report |= decision.to_result()
    if final.defaults and result.defaults:
        default_decision = Decision.from_tuned(problem, result.defaults.decision)
        model = _to_table_model(task, problem, final.defaults, default_decision)
        study.write_arrays("default", dict(model.apply_decision(final.defaults.outputs)))
    report["default_test_score"] = score_on_test(task, study.read_arrays("default"), "default")
    return _FittedModel(final.refit, decision, report, final.spec), final


def _rebuild_model(study: Study, task: TableTask, problem: Problem, cores: int) -> _FittedModel:
    """Fit the model of the finished `study` again."""
    search_outcome, report = (
        study.get_metadata("ending"),
        study.get_metadata("result") | {"n_fits": 0},
    )
    spec = get_spec_type(search_outcome).from_outcome(problem, search_outcome)
    with _wrap_refit_errors():
        refit, fitted_on = spec.rebuild_model(cores, task.test_features)
    if search_outcome["members"]:
        report["fitted_on"] = fitted_on
    residuals = _load_residuals(study) or spec.recompute_residuals(cores)
    return _FittedModel(refit, Decision.from_result(report, residuals), report, spec)


def _load_residuals(study: Study) -> Residuals | None:
    fields = study.get_metadata("residuals")
    return fields and Residuals(**fields)


def _record_report(
    study: Study, report: dict[str, Any], start_time: float, **metadata: Any
) -> dict[str, Any]:
    seconds = round(time.monotonic() - start_time, 2)
    report = report | {"metric": study.get_metadata("metric"), "study": str(study.directory)}
    report = json.loads(json.dumps(report | {"seconds": seconds}, default=str))
    study.set_metadata(
        result=report, is_finished=report["stop_reason"] != "interrupted", **metadata
    )
    study.remove_reports()
    return report


def _get_optional_deadline(report: dict[str, Any], config: SearchConfig) -> float:
    """Return the deadline for optional work: -inf after Ctrl-C or with a fallback model."""
    is_late = report["stop_reason"] == "interrupted" or report["fitted_on"] in FALLBACKS
    return -math.inf if is_late else config.deadline


def _to_table_model(
    task: TableTask, problem: Problem, refit: Refit, decision: Decision
) -> TableModel:
    """Wrap `refit`, which was fitted on the rows of `problem`, with the schema and `decision`."""
    dataset = task.dataset
    return TableModel(
        refit.model,
        dataset.schema,
        dataset.classes,
        dataset.label_texts,
        task.positive_index,
        decision.threshold,
        decision.fit_residuals(problem),
        decision.fit_adjustment(problem, len(dataset.label_texts)),
    )


def _measure_importance(
    task: TableTask, model: TableModel, report: dict[str, Any], start_time: float, deadline: float
) -> dict[str, Any] | None:
    """Return the column importance, or None if `deadline` is near. `jaxhpo report` retries."""
    now = time.monotonic()
    max_seconds = max(_IMPORTANCE_SECONDS, _IMPORTANCE_FRACTION * (now - start_time))
    if (seconds := min(max_seconds, deadline - now)) <= 0:
        return None
    test_data = task.test_features, get_test_targets(task)
    with contextlib.suppress(KeyboardInterrupt):
        return compute_permutation_importance(
            model, *test_data, task.metric, report["predict_seconds"], seconds, seconds
        )
    return None


@contextlib.contextmanager
def _wrap_refit_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        type_prefix = "" if isinstance(error, JaxhpoError) else f"{type(error).__name__}: "
        message = f"The search is saved, but the refit failed. {type_prefix}{str(error)[:300]}"
        raise JaxhpoError(message) from None
