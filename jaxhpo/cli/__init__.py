"""The `jaxhpo` command. Anything slow to import is imported by the command that needs it."""

import click

from jaxhpo.cli import common, export, pretraining, results, tuning
from jaxhpo_envs.families import parse_family_names


@click.command()
@common.models_option
@click.option("--space", type=click.Choice(["wide", "paper"]), default="wide")
def space(model: tuple[str, ...], space: str) -> None:
    """Print a built-in space as TOML, to copy and edit."""
    with common.command_context():
        from jaxhpo.tables.task_types import get_task_type

        tasks, joined_model = ("classification", "regression"), "+".join(dict.fromkeys(model))
        names = [name for task in tasks for name in parse_family_names(joined_model, task)]
        text = get_task_type(joined_model).render_space(list(dict.fromkeys(names)), space)
        click.echo(text, nl=False)


@click.group(
    commands=[
        *(tuning.run, tuning.resume, results.predict, results.score, results.report),
        *(results.trials, export.export, space, pretraining.collect, pretraining.train),
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="jaxhpo")
def main() -> None:
    """Tune the hyperparameters of scikit-learn and XGBoost models."""
