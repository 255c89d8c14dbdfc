"""The copy of the search space in a study, which later edits and upgrades do not affect."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxhpo.storage.database import STUDY_SPACE_FILE
from jaxhpo_envs.errors import create_unknown_name_error
from jaxhpo_envs.families import FAMILY_NAMES, get_family
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.spaces.files import read_entries


def render_family_space(name: str, space: str) -> str:
    """Return `space` as TOML, with the hyperparameters of the family `name` at the top level."""
    path = get_family(name).get_space_file(space)
    read_entries(path)
    return path.read_text("utf-8-sig")


def render_space_tables(names: Sequence[str], space: str) -> str:
    """Return `space` as TOML, with a table for each family in `names`, by default "wide"."""
    texts, user_entries = [], {}
    if space not in ("wide", "paper"):
        user_entries = read_entries(space)
        for name in user_entries.keys() - set(FAMILY_NAMES):
            raise create_unknown_name_error(
                f"model in {space}, which needs a table for each:", name, names
            )
        texts, space = [Path(space).read_text("utf-8-sig")], "wide"
    for name in [name for name in names if name not in user_entries]:
        family = get_family(name)
        path = family.get_blend_space_file() if space == "wide" else family.get_space_file(space)
        family_space = path.read_text("utf-8")
        texts.append(f"[{name}]\n" + re.sub(r"(?m)^\[", f"[{name}.", family_space))
    return "\n".join(texts)


def ensure_study_space(study_directory: Path, render_space: Callable[[], str]) -> Path:
    """Return the path of the space file in `study_directory`, writing it if it does not exist."""
    if not (space_path := study_directory / STUDY_SPACE_FILE).exists():
        text = render_space()
        with write_atomically(space_path) as temporary_path:
            temporary_path.write_text(text, "utf-8")
    return space_path
