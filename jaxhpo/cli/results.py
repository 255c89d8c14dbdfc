"""`predict`, `score`, `report` and `trials`: the commands that read a study."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from jaxhpo.cli import common
from jaxhpo.cli.common import FRACTION, PATH
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.imports import preload

study_argument = click.argument("study_directory", metavar="DIR", type=PATH)
_out_option = click.option(
    "--out", type=PATH, help="A new .csv or .parquet file.  [default: print CSV]"
)


@click.command()
@study_argument
@click.argument("data", type=PATH)
@click.option("--proba", is_flag=True, help="Add a column for each class's probability.")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy this column, such as an ID.")
@click.option(
    "--interval",
    type=FRACTION,
    metavar="SHARE",
    help="Add low and high, to cover this fraction of values.",
)
@click.option("--threshold", type=FRACTION, metavar="X", help="Override the model's threshold.")
@_out_option
@common.reading_options
def predict(study_directory: Path, data: Path, out: Path | None, **options: Any) -> None:
    """Predict each row of DATA with the model of the study in DIR."""
    with common.command_context():
        require_new_file(out)
        common.preload_with_skops("jaxhpo.tables.predicting")
        from jaxhpo.tables.predicting import PredictOptions, predict_file
        from jaxhpo_envs.preprocessing.raw_table import ReadOptions

        option_values = {
            name: options.pop(name) for name in ("proba", "keep", "interval", "threshold")
        }
        predict_options = PredictOptions(**option_values, as_text=not _is_parquet(out))
        _write_table(
            predict_file(study_directory, data, ReadOptions(**options), predict_options), out
        )


@click.command()
@study_argument
@click.argument("data", type=PATH)
@common.json_option
@common.reading_options
def score(study_directory: Path, data: Path, as_json: bool, **read_options: Any) -> None:
    """Score the model of the study in DIR on the labelled rows of DATA, and look for drift."""
    with common.command_context():
        common.preload_with_skops("jaxhpo.tables.scoring")
        from jaxhpo.tables.scoring import score_file, summarize_score
        from jaxhpo_envs.preprocessing.raw_table import ReadOptions

        score_report = score_file(study_directory, data, ReadOptions(**read_options))
        lines = (
            [json.dumps(score_report)]
            if as_json
            else map(common.escape_control_characters, summarize_score(score_report))
        )
        click.echo("\n".join(lines))


@click.command()
@study_argument
def report(study_directory: Path) -> None:
    """Write DIR/report.html, one page that works offline, and DIR/trials.csv."""
    with common.command_context():
        preload(["jaxhpo.report", "sklearn.ensemble"])
        from jaxhpo.report import write_report

        click.echo(write_report(study_directory))


@click.command()
@study_argument
def trials(study_directory: Path) -> None:
    """Print the trials of the study in DIR as CSV."""
    with common.command_context():
        from jaxhpo.storage.frames import load_trials

        _write_table(load_trials(study_directory), None)


def require_new_file(out: Path | None) -> None:
    if out and (out.exists() or not out.parent.is_dir()):
        raise JaxhpoError(f"--out must be a new file in a directory that exists, got {out}.")


def _is_parquet(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in (".parquet", ".pq")


def _write_table(frame: Any, out: Path | None) -> None:
    from jaxhpo.storage.frames import write_csv

    if out is None:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        write_csv(frame, sys.stdout)
        sys.stdout.flush()
        return
    with write_atomically(out) as temporary_path:
        if _is_parquet(out):
            frame.to_parquet(temporary_path, index=False)
        else:
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                write_csv(frame, file)
