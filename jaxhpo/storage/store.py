"""The trials and fits of any search or tuner, as rows of a study."""

import dataclasses
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhpo.storage.database import Study, from_npz, to_npz
from jaxhpo.storage.identity import restore_params, to_json_params
from jaxhpo_envs.evaluation.fidelity import IterationRule, Step
from jaxhpo_envs.evaluation.records import (
    Checkpoint,
    Fit,
    Job,
    Measurement,
    Store,
    Task,
    Trial,
    TrialKind,
    TrialState,
)
from jaxhpo_envs.spaces import Space

# Above this total, the predictions of the trials with the lowest scores are dropped.
MAX_PREDICTION_BYTES = 256 << 20


class StudyStore(Store):
    """A store that commits each trial and fit at once. Times continue from earlier runs.

    Without `space`, objects among a trial's hyperparameters are read as their descriptions.
    """

    keeps_predictions = True

    def __init__(self, study: Study, space: Space | None = None, started: float = 0.0) -> None:
        self.study, self._space, self._has_written = study, space, False
        query = "SELECT kind, trial, max(started + seconds) FROM fits GROUP BY kind, trial"
        self._end_times = {(kind, number): end for kind, number, end in study.fetch_rows(query)}
        ((last_trial_end,),) = study.fetch_rows("SELECT coalesce(max(ended), 0) FROM trials")
        self._time_offset = max([last_trial_end, *self._end_times.values()]) - started
        ((self._n_bytes,),) = study.fetch_rows("SELECT total(length(npz)) FROM predictions")

    def trials(self) -> list[Trial]:
        rows = self.study.fetch_rows("SELECT * FROM trials ORDER BY number")
        return [_deserialize_trial(row, self._space) for row in rows]

    def jobs(self) -> list[tuple[TrialKind, int, Job]]:
        rows = self.study.fetch_rows("SELECT * FROM fits ORDER BY rowid")
        return [(TrialKind(row["kind"]), row["trial"] or 0, _deserialize_job(row)) for row in rows]

    def predictions(self, number: int | None) -> dict[int, np.ndarray]:
        return read_predictions(self.study, number)

    def put_trials(self, trials: Sequence[Trial]) -> None:
        if trials:
            if not self._has_written:
                self._has_written = True
                self.study.remove_reports()
            has_result = any(trial.state is not TrialState.RUNNING for trial in trials)
            with self.study.open_transaction(is_durable=has_result) as connection:
                query = "REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
                connection.executemany(query, map(self._serialize_trial, trials))

    def put_job(self, kind: TrialKind, number: int, job: Job) -> None:
        task, fit = job.task, job.fit
        assert fit is not None
        details = {
            # A refinement has no row of its own until it ends.
            "params": to_json_params(task.params) if kind is TrialKind.REFINEMENT else {},
            "sizes": list(task.iterations),
            "auto_size": task.rule is not IterationRule.FIXED,
            "checkpoints": list(fit.checkpoints),
            "measurements": [
                [n_iterations, _serialize_measurement(measurement)]
                for n_iterations, measurement in fit.measurements.items()
            ],
            "error": fit.error,
            "timed_out": fit.timed_out,
        }
        trial, started = _get_stored_number(kind, number), self._time_offset + job.started
        self._end_times[kind, trial] = started + fit.seconds
        row = trial, *task.step, job.worker, started, fit.seconds, json.dumps(details), kind
        with self.study.open_transaction(is_durable=False) as connection:
            connection.execute("INSERT INTO fits VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def put_predictions(self, trial: Trial, by_split: Mapping[int, np.ndarray]) -> None:
        if (
            not 0
            < sum(predictions.nbytes for predictions in by_split.values())
            <= MAX_PREDICTION_BYTES
        ):
            return
        blob = to_npz({str(split): predictions for split, predictions in by_split.items()})
        row = _get_stored_number(trial.kind, trial.number), trial.reward, blob
        with self.study.open_transaction(is_durable=False) as connection:
            connection.execute("REPLACE INTO predictions VALUES (?, ?, ?)", row)
            self._n_bytes += blob.nbytes
            if self._n_bytes > MAX_PREDICTION_BYTES:
                connection.execute(_DROP_WORST_PREDICTIONS, [MAX_PREDICTION_BYTES])
                ((self._n_bytes,),) = connection.execute(
                    "SELECT total(length(npz)) FROM predictions"
                )

    def _serialize_trial(self, trial: Trial) -> tuple:
        details = {
            "splits": list(map(_serialize_measurement, trial.splits)),
            "sample": trial.sample and _serialize_measurement(trial.sample),
            "path": list(trial.path),
            "curve": list(trial.curve),
            **trial.history,
        }
        number, end_time = _get_stored_number(trial.kind, trial.number), None
        if trial.state is not TrialState.RUNNING:
            end_time = self._end_times.get(
                (trial.kind, number), self._time_offset + time.monotonic()
            )
        params = json.dumps(to_json_params(trial.params))
        point = None if trial.point is None else json.dumps(trial.point.tolist())
        result = trial.reward, trial.error, trial.parent, json.dumps(details), end_time
        return number, trial.state, params, point, *result, trial.kind


_DROP_WORST_PREDICTIONS = """
    DELETE FROM predictions WHERE rowid IN (
        SELECT id FROM (
            SELECT rowid AS id, sum(length(npz)) OVER (ORDER BY score DESC, rowid) AS total
            FROM predictions
        ) WHERE total > ?
    )"""


def read_predictions(study: Study, number: int | None) -> dict[int, np.ndarray]:
    """Return the validation predictions of trial `number` by split. None selects the defaults."""
    rows = study.fetch_rows("SELECT npz FROM predictions WHERE trial IS ?", [number])
    return {
        int(split): predictions for row in rows for split, predictions in from_npz(row[0]).items()
    }


def get_or_store_splits(study: Study, name: str, splits: Sequence[Any]) -> list[Any]:
    """Return the splits stored in `study` under `name`, first storing `splits` if it has none."""
    if not (arrays := study.read_arrays(name)):
        parts = [rows.astype(np.int32) for split in splits for rows in split]
        study.write_arrays(name, {str(index): rows for index, rows in enumerate(parts)})
        return list(splits)
    return [(arrays[str(index)], arrays[str(index + 1)]) for index in range(0, len(arrays), 2)]


def _get_stored_number(kind: TrialKind, number: int) -> int | None:
    return number if kind.is_counted else None


def _serialize_measurement(measurement: Measurement) -> dict[str, Any]:
    values = {f.name: getattr(measurement, f.name) for f in dataclasses.fields(measurement)}
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in values.items()
        if value is not None
    }


def _deserialize_trial(row: Any, space: Space | None) -> Trial:
    details = json.loads(row["details"])
    point = row["point"] and np.array(json.loads(row["point"]), np.float32)
    sample = details.pop("sample", None)
    return Trial(
        row["number"] or 0,
        restore_params(json.loads(row["params"]), point, space),
        TrialState(row["state"]),
        math.nan if row["score"] is None else row["score"],
        [Measurement(**fields) for fields in details.pop("splits", ())],
        sample and Measurement(**sample),
        row["error"],
        point=point,
        path=details.pop("path", ()),
        curve=[(iteration, score) for iteration, score in details.pop("curve", ())],
        parent=row["parent"],
        kind=TrialKind(row["kind"]),
        history=details,
    )


def _deserialize_job(row: Any) -> Job:
    details = json.loads(row["details"])
    step = Step(row["split"], row["n_rows"])
    rule = IterationRule.UNTIL_STALL if details["auto_size"] else IterationRule.FIXED
    task = Task(details["params"], step, details["sizes"], rule)
    checkpoints = [Checkpoint(*fields) for fields in details.get("checkpoints", ())]
    measurements = {
        n_iterations: Measurement(**fields) for n_iterations, fields in details["measurements"]
    }
    return Job(
        task,
        Fit(
            measurements,
            row["seconds"],
            details["error"],
            details["timed_out"],
            checkpoints=checkpoints,
        ),
    )
