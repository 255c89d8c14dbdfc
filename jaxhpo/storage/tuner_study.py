"""A `Tuner`'s trials, reported values and policy checkpoint in a study."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxhpo.search.trial_proposer import Event
from jaxhpo.search.tuner_trial import Trial
from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import (
    describe_space,
    get_space_fields,
    require_same_inputs,
    require_same_objects,
)
from jaxhpo.storage.resuming import require_creator
from jaxhpo.storage.store import StudyStore
from jaxhpo_envs.evaluation import records
from jaxhpo_envs.spaces import Params, Space

_CHECKPOINT_NAME = "tuner_checkpoint"
# Only a tuner's study has this table. SQLite stores NaN as NULL.
_CREATE_REPORTS = """CREATE TABLE IF NOT EXISTS reports (
    trial INTEGER, step INTEGER, value REAL, PRIMARY KEY (trial, step)) WITHOUT ROWID"""


class TunerStudy:
    """The locked study in `directory`. It numbers each ask and tell, for a replay in order.

    Attributes:
        event_count: The number of asks and tells.
    """

    def __init__(self, directory: Path, space: Space, direction: str) -> None:
        study, _ = Study.open_or_create(
            directory, maker="Tuner", metric="value", direction=direction
        )
        self._study, self._space = study, space
        self.event_count = 0
        self._running_records: dict[int, records.Trial] = {}
        try:
            require_creator(study, "Tuner")
            require_same_inputs(study, direction=direction)
            objects = {"space": get_space_fields(space)}
            require_same_objects(study, objects, lambda: {"space": describe_space(space)})
            study.fetch_rows(_CREATE_REPORTS)
            self._store = StudyStore(study, space, time.monotonic())
        except BaseException:
            self.close()
            raise

    def load_trials(self, sign: float) -> tuple[list[Trial], list[Event]]:
        """Return the trials by number, and the events in order, with `sign` times the scores."""
        trials, events = [], {}
        for record in self._store.trials():
            number, params, history = record.number, self._restore_params(record), record.history
            value = record.reward if record.is_complete else None
            trials.append(
                Trial(number, params, record.state.value, value, record.point, error=record.error)
            )
            ask = Event(number, params, record.point, history["is_proposed"], None)
            events[history["asked"]] = ask
            if "told" in history:
                events[history["told"]] = ask._replace(reward=sign * record.reward)
            else:
                self._running_records[number] = record
        query = "SELECT trial, step, value FROM reports ORDER BY trial, step"
        for number, step, value in self._study.fetch_rows(query):
            trials[number].reported_values[step] = math.nan if value is None else value
        self.event_count = max(events, default=-1) + 1
        return trials, [events[index] for index in sorted(events)]

    def write_ask(self, trial: Trial, is_proposed: bool) -> None:
        """Add the running `trial`. `is_proposed` is false for a configuration from the user."""
        history = {"asked": self.event_count, "is_proposed": is_proposed}
        record = records.Trial(trial.number, trial.params, point=trial.point, history=history)
        self._store.put_trials([record])
        self._running_records[trial.number] = record
        self.event_count += 1

    def write_report(self, number: int, step: int, value: float) -> None:
        """Add the `value` of trial `number` at `step`, replacing any from that step on."""
        with self._study.open_transaction(is_durable=False) as connection:
            connection.execute("DELETE FROM reports WHERE trial = ? AND step >= ?", (number, step))
            connection.execute("INSERT INTO reports VALUES (?, ?, ?)", (number, step, value))

    def write_tell(self, number: int, state: str, score: float, error: str | None) -> None:
        """End trial `number`. `score` is its value, an estimate if it is pruned, or NaN."""
        record = self._running_records[number]
        history = {**record.history, "told": self.event_count}
        record = replace(record, state=records.TrialState(state), reward=score, error=error)
        self._store.put_trials([replace(record, history=history)])
        del self._running_records[number]
        self.event_count += 1

    def read_checkpoint(self) -> dict[str, np.ndarray]:
        """Return the policy's latest checkpoint, or an empty dict."""
        return self._study.read_arrays(_CHECKPOINT_NAME)

    def write_checkpoint(self, checkpoint: Mapping[str, np.ndarray]) -> None:
        """Replace the policy's checkpoint."""
        self._study.write_arrays(_CHECKPOINT_NAME, dict(checkpoint))

    def close(self) -> None:
        self._study.close()

    def _restore_params(self, record: records.Trial) -> Params:
        if not record.history["is_proposed"]:
            return record.params
        # JSON keeps numbers exactly, but turns a tuple into a list.
        return {
            name: record.params[name] if type(value) in (int, float) else value
            for name, value in self._space.decode(record.point).items()
        }
