"""Fit a short search on each table, and time its model in Python and as an ONNX file."""

import itertools
import json
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import pandas as pd
from threadpoolctl import threadpool_limits

from jaxhpo import load_model
from jaxhpo.ensemble.blend import Blend
from jaxhpo.storage.database import MODEL_FILE
from jaxhpo_envs.preprocessing.literals import format_cell
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions
from timing import EXISTING_PATH, measure_median_seconds, run_python, time_call


def create_inputs(
    columns: list[dict[str, str]], frame: pd.DataFrame, features: pd.DataFrame
) -> dict[str, np.ndarray]:
    """Return the graph's inputs: strings from the raw `frame`, and numbers from `features`."""
    inputs = {}
    for column in columns:
        name, kind = column["name"], column["kind"]
        values = features[name]
        if kind in ("category", "text"):
            values = frame[name].astype(object).map(format_cell, na_action="ignore").fillna("")
        elif kind == "date":
            clock_times = values.dt.tz_localize("UTC").dt.tz_convert(column.get("zone"))
            values = (clock_times.dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds()
        inputs[name] = values.to_numpy(object if kind in ("category", "text") else float)[:, None]
    return inputs


def list_members(estimator: Any) -> list[list[Any]]:
    """Return the pipelines of each member of `estimator`. Only a blend has several members."""
    if isinstance(estimator, Blend):
        return list(map(list, estimator.estimators))
    return [getattr(estimator, "estimators", [estimator])]


def measure_python(table: Path, study: Path) -> str:
    """Return a line on the median time of `predict` for one row of `table`, and on the members."""
    model, frame = load_model(study), pd.read_parquet(table).head(50)
    records = itertools.cycle(frame.to_dict("records"))
    frames = itertools.cycle([frame[index : index + 1] for index in range(len(frame))])
    seconds = {
        "dict": measure_median_seconds(lambda: model.predict(next(records)), 0.5),
        "DataFrame": measure_median_seconds(lambda: model.predict(next(frames)), 0.5),
    }
    members = list_members(model.estimator)
    features = model.read(RawTable.from_frame(frame[:1]), ReadOptions())
    if boosters := [
        (pipeline[-1].get_booster(), pipeline[0].encode_table(features, as_codes=True))
        for pipeline in itertools.chain(*members)
        if hasattr(pipeline[-1], "get_booster")
    ]:
        with threadpool_limits(1):
            seconds["its raw boosters"] = measure_median_seconds(
                lambda: [b.inplace_predict(row, validate_features=False) for b, row in boosters],
                0.3,
            )
    return (
        f"{table.stem:<20} 1 row in Python: "
        + "".join(f"{name} {1e3 * value:5.2f} ms  " for name, value in seconds.items())
        + " + ".join(f"{len(models)} {type(models[0][-1]).__name__}" for models in members)
    )


def measure_export(table: Path, study: Path, row_count: int, thread_count: int) -> str:
    """Return a line on the export of the model in `study`, which was fitted on `table`."""
    model, frame, path = load_model(study), pd.read_parquet(table), study / "model.onnx"
    export_seconds = time_call(lambda: model.export_onnx(path), time.process_time)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    features = model.read(RawTable.from_frame(frame), ReadOptions()).frame
    inputs = create_inputs(columns, frame, features)
    outputs = session.run(None, inputs)
    if hasattr(model, "classes_"):
        difference = np.abs(outputs[1] - model.predict_proba(frame)).max()
    else:
        difference = np.abs(outputs[0] - model.predict(frame)).max() / frame["target"].std()
    row, batch = (
        {name: values[np.arange(count) % len(frame)] for name, values in inputs.items()}
        for count in (1, row_count)
    )
    row_seconds = measure_median_seconds(lambda: session.run(None, row), 0.3)
    batch_seconds = time_call(lambda: session.run(None, batch))
    return (
        f"{table.stem:<20} difference {difference:7.1e}  1 row {1e3 * row_seconds:5.2f} ms"
        f"  {row_count:,} rows {batch_seconds:6.2f} s  {path.stat().st_size / 1e6:5.1f} MB"
        f"  export {export_seconds:4.1f} CPU s"
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("tables", type=EXISTING_PATH, nargs=-1, required=True)
@click.option("--model", default="auto", help="That of `jaxhpo run`.")
@click.option("--time-budget", default=10.0, help="Seconds for each search.")
@click.option("--studies", type=Path, help="Keep the studies here, and reuse those that exist.")
@click.option("--rows", "row_count", default=100_000, help="Rows of the timed batch.")
@click.option("--threads", "thread_count", default=0, help="Of ONNX Runtime; 0 is all cores.")
def main(
    tables: tuple[Path, ...],
    model: str,
    time_budget: float,
    studies: Path | None,
    row_count: int,
    thread_count: int,
) -> None:
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as directory:
        for table in tables:
            study = (studies or Path(directory)).absolute() / f"{table.stem}-{model}"
            if not (study / MODEL_FILE).exists():
                run_python(
                    *("-m", "jaxhpo", "run", table.absolute(), "--target", "target"),
                    *("--model", model, "--time-budget", time_budget, "--out", study),
                    directory=directory,
                )
            click.echo(measure_python(table, study))
            click.echo(measure_export(table, study, row_count, thread_count))


if __name__ == "__main__":
    main()
