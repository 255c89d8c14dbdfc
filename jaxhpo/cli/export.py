"""`export`: writes a study's model as an ONNX file."""

from pathlib import Path

import click

from jaxhpo.cli import common
from jaxhpo.cli.results import require_new_file, study_argument


@click.command()
@study_argument
@click.option("--out", type=common.PATH, required=True, help="A new .onnx file.")
def export(study_directory: Path, out: Path) -> None:
    """Write the model of the study in DIR as one ONNX file, verified against that model."""
    with common.command_context():
        require_new_file(out)
        common.preload_with_skops("jaxhpo.storage.model_file")
        from jaxhpo.storage.model_file import load_model

        difference = load_model(study_directory).export_onnx(out)
        click.echo(
            f"Wrote {out}, {out.stat().st_size / 1e6:,.2f} MB. On synthetic rows it is within"
            f" {difference:.0e} of the saved model."
        )
