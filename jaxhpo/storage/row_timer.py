"""Measuring the time that a model takes to predict one row that is given as a dict."""

import math
import time
import warnings
import weakref
from typing import Any

import pandas as pd

from jaxhpo.ensemble.latency import LatencyLimit
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema

# Each call has another row. After the minimum count, calls continue for at most `_MAX_SECONDS`.
_MIN_CALL_COUNT, _MAX_CALL_COUNT, _MAX_SECONDS = 3, 9, 0.03


class RowTimer:
    """Times estimators on the first rows of `X`, a training table that has the `schema`."""

    def __init__(self, X: pd.DataFrame, schema: Schema) -> None:
        self._schema = schema
        self._min_seconds = weakref.WeakKeyDictionary[Any, float]()
        self._records = X.iloc[:_MAX_CALL_COUNT].to_dict("records")
        # A service receives dates as text, which takes longer to parse.
        for record in self._records:
            for name, value in record.items():
                if isinstance(value, pd.Timestamp):
                    record[name] = value.isoformat() + "Z" * bool(schema.forms[name].zone)

    def measure_ms(self, estimator: Any) -> float:
        """Return the milliseconds to parse a row and, unless it is None, to run `estimator`.

        As in `timeit`, it is the minimum, which other processes affect least. That is over all the
        measurements of `estimator`, so one that has met a limit is not reported to exceed it.
        """
        model, times = TableModel(estimator, self._schema), list[float]()
        with warnings.catch_warnings(action="ignore"):
            # The first call builds the model's lookups, and is not counted.
            for record in (self._records[-1], *self._records):
                start_time = time.perf_counter()
                features = model.read(RawTable.from_rows(record), ReadOptions())
                if estimator is not None:
                    model.predict_outputs(features)
                times.append(time.perf_counter() - start_time)
                if len(times) > _MIN_CALL_COUNT and sum(times[1:]) > _MAX_SECONDS:
                    break
        key = self if estimator is None else estimator
        self._min_seconds[key] = min(self._min_seconds.get(key, math.inf), *times[1:])
        return 1000 * self._min_seconds[key]

    def create_limit(self, max_ms: float | None) -> LatencyLimit | None:
        return None if max_ms is None else LatencyLimit(max_ms, self.measure_ms)
