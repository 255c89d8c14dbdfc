"""The `collect` and `train` commands."""

from pathlib import Path

import click

from jaxhpo.cli import common
from jaxhpo.cli.common import COUNT, PATH, SECONDS
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import AUTO, FAMILY_NAMES

# Compiling for a GPU can take minutes, and pays off only from this many simulated searches.
_MIN_SEARCHES_FOR_GPU = 20_000


@click.command()
@click.argument("tables", nargs=-1, required=True, type=PATH)
@click.option(
    "--out",
    type=PATH,
    required=True,
    help="Parquet; .npz for curves; auto: a directory.",
)
@click.option(
    "--model",
    "models",
    type=click.Choice([AUTO, *FAMILY_NAMES]),
    multiple=True,
    default=["xgboost", "svc", "random_forest"],
    help="Repeatable. With auto, record a blend's trials and their predictions.",
)
@click.option("--target", metavar="COLUMN", help="[default: each table's last column]")
@click.option(
    "--seconds",
    type=SECONDS,
    help="Fit time for each table and model.  [default: 4, or 30 for auto]",
)
@common.workers_option
def collect(
    tables: list[Path],
    out: Path,
    models: list[str],
    target: str | None,
    seconds: float | None,
    workers: int | None,
) -> None:
    """Fit configurations on TABLES, or read a study's, for `train`. Repeat it to resume."""
    with common.command_context():
        from jaxhpo.pretraining.collect import collect
        from jaxhpo_envs.pools import count_workers

        seconds = seconds or (30 if AUTO in models else 4)
        collect(tables, target, models, out, seconds, count_workers(workers or -1))


@click.command()
@click.argument("input_path", type=PATH)
@click.option("--out", type=PATH, required=True, help="A new .npz file.")
@click.option("--base", type=PATH, help="Weights for the unlearned fields.  [default: shipped]")
@click.option("--rounds", type=click.IntRange(0), help="[default: 144, or 12 for curves]")
@click.option("--n-envs", type=COUNT, help="Simulated searches.  [default: 32, or 256 for curves]")
@common.seed_option
@common.device_option
def train(
    input_path: Path,
    out: Path,
    base: Path | None,
    rounds: int | None,
    n_envs: int | None,
    seed: int,
    device: str,
) -> None:
    """Train weights for `run --agent` on a file or directory from `collect`. Repeat to resume."""
    with common.command_context():
        from jaxhpo.cli.devices import select_device

        if out.suffix != ".npz" or out.exists() or not out.parent.is_dir():
            raise JaxhpoError(f"--out must be a new .npz file in an existing directory, got {out}.")
        default_rounds, default_envs = (12, 256) if input_path.suffix == ".npz" else (144, 32)
        rounds, n_envs = default_rounds if rounds is None else rounds, n_envs or default_envs
        select_device(device, is_large=rounds * n_envs >= _MIN_SEARCHES_FOR_GPU)
        from jaxhpo.policies.pretrained.weights import SHIPPED_WEIGHTS_PATH
        from jaxhpo.pretraining.train import train

        train(input_path, out, rounds, n_envs, seed, base or SHIPPED_WEIGHTS_PATH)
