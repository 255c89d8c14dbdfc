"""Studies for which the reader has no write permission."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from jaxhpo import JaxhpoError, Tuner, load_trials
from jaxhpo.storage.database import Study

SPACE = {"x": list(range(9))}
NOBODY_UID = 65534


@contextlib.contextmanager
def drop_privileges():
    user_id = os.geteuid()
    os.seteuid(user_id or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(user_id)


@pytest.fixture
def public_directory():
    """Yield a world-readable directory, as `tmp_path` is inaccessible to other users."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.mark.parametrize("modes", [(0o555, 0o444), (0o777, 0o444), (0o555, 0o666)], ids=str)
@pytest.mark.parametrize("state", ["closed", "killed", "killed and copied", "running"])
def test_reader_loads_every_trial_and_changes_no_file(public_directory, state, modes):
    directory = public_directory / "study"
    tuner = Tuner(SPACE, storage=directory)
    for x in range(5):
        tuner.add({"x": x}, x)
    expected = load_trials(directory)
    if state.startswith("killed"):
        ignore = shutil.ignore_patterns("*-shm") if state.endswith("copied") else None
        directory = shutil.copytree(directory, public_directory / "left", ignore=ignore)
    if state != "running":
        tuner.close()
    for path in directory.iterdir():
        path.chmod(modes[1])
    directory.chmod(modes[0])
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    with drop_privileges():
        trials = load_trials(directory)
        with pytest.raises(JaxhpoError, match="is read-only for you"):
            Study.open(directory, writable=True)
    assert trials["score"].tolist() == [0, 1, 2, 3, 4]
    assert trials.equals(expected)
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_contents


def test_new_study_in_a_read_only_directory_is_rejected(public_directory):
    public_directory.chmod(0o555)
    with drop_privileges(), pytest.raises(JaxhpoError, match="Permission denied"):
        Study.open_or_create(public_directory / "study")
