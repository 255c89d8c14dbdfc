"""Collects meta-data, curves or recordings for each pair of table and model family."""

import logging
from collections.abc import Sequence
from pathlib import Path

from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo.pretraining.curves import record_curves
from jaxhpo.pretraining.meta_data import append_meta_data, read_meta_data
from jaxhpo.pretraining.record import record_trials
from jaxhpo.pretraining.sweep import read_study_rows, run_sweep
from jaxhpo_envs.curves.files import load_curves, save_curves
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import AUTO, parse_family_names
from jaxhpo_envs.replay.recordings import find_recordings

logger = logging.getLogger(__name__)


def collect(
    table_paths: Sequence[Path],
    target: str | None,
    models: Sequence[str],
    output_path: Path,
    seconds: float,
    n_workers: int,
) -> None:
    """Add to `output_path` each pair of table and family that it lacks.

    Args:
        table_paths: Table files. For meta-data, also the directories of finished studies.
        target: The target column; None selects each table's last column.
        models: Family names. If one is "auto", `output_path` is a directory of recordings.
            Otherwise it has curves if it ends in .npz, and else meta-data as Parquet.
        seconds: The approximate fit time of each pair.
    """
    is_recording, is_curves = AUTO in models, output_path.suffix == ".npz"
    if is_recording and is_curves:
        raise JaxhpoError(f"--out must be a directory for --model auto, got {output_path}.")
    curves = load_curves(output_path) if is_curves and output_path.exists() else {}
    paths_by_table = _index_by_table_name(table_paths)
    existing_pairs = {tuple(name.split("/")[:2]) for name in curves}
    if not is_curves:
        existing_pairs.update(_read_existing_pairs(output_path, is_recording))
    for seed, (table, path) in enumerate(paths_by_table.items()):
        is_study = path.is_dir() and not (is_recording or is_curves)
        dataset = None if is_study else load_dataset(path, Roles(target))
        for family in (
            models if dataset is None else parse_family_names("+".join(models), dataset.task)
        ):
            if (table, family) in existing_pairs:
                continue
            existing_pairs.add((table, family))
            count = 0
            if dataset is None:
                count = append_meta_data(output_path, table, family, read_study_rows(path, family))
            elif is_curves:
                for name, task in record_curves(dataset, family, seed, seconds, n_workers).items():
                    curves[f"{table}/{family}/{name}"], count = task, max(count, len(task.losses))
                save_curves(output_path, curves)
            elif not is_recording:
                rows = run_sweep(dataset, family, seed, seconds, n_workers)
                count = append_meta_data(output_path, table, family, rows)
            elif recording := record_trials(dataset, family, seconds, n_workers):
                recording.save(output_path / table / f"{family}.npz")
                count = len(recording.ranks)
            if count:
                logger.info("%s on %s: %d configurations", family, table, count)


def _index_by_table_name(paths: Sequence[Path]) -> dict[str, Path]:
    names = [path.resolve().name if path.is_dir() else path.stem for path in paths]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise JaxhpoError(f"Table names must be unique, but {duplicates[0]!r} is repeated.")
    return dict(zip(names, paths, strict=True))


def _read_existing_pairs(output_path: Path, is_recording: bool) -> set[tuple[str, str]]:
    """Return the `(table, family)` pairs that `output_path` contains."""
    if not output_path.exists():
        return set()
    if not is_recording:
        meta_data = read_meta_data(output_path)
        return set(zip(meta_data["table"], meta_data["family"], strict=True))
    if output_path.is_file():
        raise JaxhpoError(f"--out must be a directory for --model auto: {output_path} is a file.")
    return set(find_recordings(output_path))
