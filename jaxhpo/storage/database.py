"""The study's directory and its SQLite file. docs/studies.md describes the format.

It imports nothing slow, so that a command opens its study immediately after start-up.
"""

import contextlib
import io
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxhpo.storage.migrations import MIGRATIONS
from jaxhpo_envs.errors import JaxhpoError, require_format

FORMAT_VERSION = 3
DATABASE_FILE, LOCK_FILE, STUDY_SPACE_FILE, MODEL_FILE, AGENT_FILE = (
    "study.sqlite",
    "study.lock",
    "space.toml",
    "model.skops",
    "agent.npz",
)
REPORT_FILE, TRIALS_FILE = "report.html", "trials.csv"
_WAL, _WAL_INDEX = f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm"
_WAL_HEADER_BYTES = 32
_COPY_ATTEMPTS = 20

_TABLES = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE arrays (name TEXT PRIMARY KEY, npz BLOB NOT NULL)",
    """CREATE TABLE trials (
        number INTEGER UNIQUE, state TEXT NOT NULL, params TEXT NOT NULL, point TEXT, score REAL,
        error TEXT, parent INTEGER, details TEXT NOT NULL, ended REAL, kind TEXT NOT NULL)""",
    """CREATE TABLE fits (
        trial INTEGER, split INTEGER NOT NULL, n_rows INTEGER, worker TEXT NOT NULL,
        started REAL NOT NULL, seconds REAL NOT NULL, details TEXT NOT NULL, kind TEXT NOT NULL)""",
    "CREATE TABLE predictions (trial INTEGER UNIQUE, score REAL NOT NULL, npz BLOB NOT NULL)",
)


class Study:
    """An open study. A writer holds its lock until `close` or the end of its process."""

    def __init__(self, directory: Path, writable: bool, is_copy: bool = False) -> None:
        self.directory = directory
        self._resources = contextlib.ExitStack()
        try:
            with _translate_errors(directory):
                if writable:
                    self._acquire_lock()
                is_in_place = writable or not (
                    is_copy or _find_read_only_path(directory, DATABASE_FILE, _WAL, _WAL_INDEX)
                )
                self._connection = self._connect(
                    directory / DATABASE_FILE if is_in_place else self._copy_database(), timeout=30
                )
                self._version = self._connection.execute("PRAGMA user_version").fetchone()[0]
            require_format(directory, self._version, FORMAT_VERSION)
            if 0 < self._version < FORMAT_VERSION:
                self._migrate(writable)
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, directory: Path, writable: bool = False, *, is_copy: bool = False) -> Study:
        """Open the study in `directory`, locking it if `writable`. Raise if there is none.

        With `is_copy` it reads a temporary copy, as SQLite otherwise writes even for a reader.
        """
        with _translate_errors(directory):
            exists = (directory / DATABASE_FILE).is_file()
            study = cls(directory, writable, is_copy) if exists else None
        if study and study._version:
            return study
        if study:
            study.close()
        raise JaxhpoError(f"There is no study in {directory}.")

    @classmethod
    def open_or_create(cls, directory: Path, **metadata: Any) -> tuple[Study, bool]:
        """Return the locked study in `directory` and whether it is new, with `metadata` if so."""
        with _translate_errors(directory):
            if directory.is_file():
                raise JaxhpoError(f"A study is a directory, but {directory} is a file.")
            if not (directory / DATABASE_FILE).exists():
                for name in (STUDY_SPACE_FILE, MODEL_FILE, AGENT_FILE, REPORT_FILE, TRIALS_FILE):
                    if (directory / name).exists():
                        raise JaxhpoError(
                            f"A study would overwrite {directory / name}: choose another directory."
                        )
            directory.mkdir(parents=True, exist_ok=True)
        study = cls(directory, writable=True)
        if study._version:
            return study, False
        with contextlib.ExitStack() as on_error:
            on_error.callback(study.close)
            study.fetch_rows("PRAGMA journal_mode = WAL")
            with study.open_transaction() as connection:
                for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    connection.execute(statement)
                _write_metadata(connection, metadata)
            on_error.pop_all()
        return study, True

    @contextlib.contextmanager
    def open_transaction(self, is_durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield the connection inside one transaction, which survives the end of the process.

        If `is_durable`, it and all earlier transactions also survive a power failure.
        """
        with _translate_errors(self.directory), self._connection:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def fetch_rows(self, query: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        """Execute `query` with the bound `values`, and return all rows."""
        with _translate_errors(self.directory):
            return self._connection.execute(query, values).fetchall()

    def get_metadata(self, name: str) -> Any:
        """Return the metadata value stored under `name`, or None."""
        rows = self.fetch_rows("SELECT value FROM facts WHERE name = ?", [name])
        return json.loads(rows[0][0]) if rows else None

    def set_metadata(self, **metadata: Any) -> None:
        """Store each item of `metadata` as JSON, replacing any previous value."""
        with self.open_transaction() as connection:
            _write_metadata(connection, metadata)

    def count_trials(self) -> int:
        """Return the number of trials that count towards `max_trials`, including running ones."""
        return self.fetch_rows("SELECT count(number) FROM trials")[0][0]

    def get_trial_params(self, number: Any) -> dict[str, Any]:
        """Return the stored hyperparameters of trial `number`."""
        return json.loads(
            self.fetch_rows("SELECT params FROM trials WHERE number = ?", [int(number)])[0][0]
        )

    def read_arrays(self, name: str) -> dict[str, Any]:
        """Return the arrays stored under `name`, or an empty dict."""
        rows = self.fetch_rows("SELECT npz FROM arrays WHERE name = ?", [name])
        return from_npz(rows[0][0]) if rows else {}

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Store `arrays` under `name`, replacing any previous ones."""
        with self.open_transaction(is_durable=False) as connection:
            connection.execute("REPLACE INTO arrays VALUES (?, ?)", (name, to_npz(arrays)))

    def remove_reports(self) -> None:
        """Delete the output of `jaxhpo report`, which is stale after new trials or a new model."""
        for name in (REPORT_FILE, TRIALS_FILE):
            (self.directory / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._resources.close()

    def discard_if_empty(self) -> None:
        """Delete the study if it has no trials, as when its table could not be read."""
        if not self.fetch_rows("SELECT 1 FROM trials LIMIT 1"):
            self._connection.close()
            for name in (DATABASE_FILE, STUDY_SPACE_FILE):
                (self.directory / name).unlink(missing_ok=True)
            self.close()
            with contextlib.suppress(OSError):
                (self.directory / LOCK_FILE).unlink()
                self.directory.rmdir()

    def __enter__(self) -> Study:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _migrate(self, writable: bool) -> None:
        """Upgrade to `FORMAT_VERSION`: the file if `writable`, and otherwise an in-memory copy."""
        if not writable:
            with _translate_errors(self.directory):
                stored, self._connection = self._connection, self._connect(":memory:", timeout=0)
                stored.backup(self._connection)
        with self.open_transaction() as connection:
            for version in range(self._version, FORMAT_VERSION):
                for statement in MIGRATIONS[version]:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _acquire_lock(self) -> None:
        """Take SQLite's portable lock on a separate file, so the database stays readable."""
        if path := _find_read_only_path(self.directory, DATABASE_FILE, _WAL, _WAL_INDEX, LOCK_FILE):
            raise JaxhpoError(
                f"Cannot write to the study in {self.directory}, as {path} is read-only for you."
                " Work on a writable copy of the directory."
            )
        try:
            lock = self._connect(self.directory / LOCK_FILE, timeout=0)
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise JaxhpoError(
                f"The study in {self.directory} is in use by another search."
            ) from None

    def _copy_database(self) -> Path:
        """Return the path of a temporary copy, as SQLite needs write access even to read."""
        copy_directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(_COPY_ATTEMPTS):
            signature = _read_file_signature(self.directory)
            shutil.copyfile(self.directory / DATABASE_FILE, copy_directory / DATABASE_FILE)
            (copy_directory / _WAL).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self.directory / _WAL, copy_directory / _WAL)
            if _read_file_signature(self.directory) == signature:
                return copy_directory / DATABASE_FILE
        raise JaxhpoError(f"The study in {self.directory} changes too fast to be read. Try again.")

    def _connect(self, path: Path | str, timeout: float) -> sqlite3.Connection:
        connection = sqlite3.connect(
            path, timeout=timeout, isolation_level=None, check_same_thread=False
        )
        self._resources.callback(connection.close)
        connection.row_factory = sqlite3.Row
        return connection


@contextlib.contextmanager
def _translate_errors(directory: Path) -> Iterator[None]:
    """Raise OS and SQLite errors as a `JaxhpoError` that names `directory`."""
    try:
        yield
    except OSError as error:
        raise JaxhpoError(f"Cannot use the study in {directory}: {error}.") from None
    except sqlite3.Error as error:
        is_io_error = "disk" in str(error) and "malformed" not in str(error)
        hint = " Is the disk full? What was written before is unharmed." if is_io_error else ""
        raise JaxhpoError(f"Cannot use the study in {directory}: {error}.{hint}") from None


def _find_read_only_path(directory: Path, *names: str) -> Path | None:
    """Return `directory` or the first of its files `names` that is not writable, or None."""
    uses_effective_ids = os.access in os.supports_effective_ids
    for path in (directory, *(directory / name for name in names)):
        # Other processes create and delete the WAL, so `path` must exist before and after `access`.
        if (
            path.exists()
            and not os.access(path, os.W_OK, effective_ids=uses_effective_ids)
            and path.exists()
        ):
            return path
    return None


def _read_file_signature(directory: Path) -> tuple[int, int, bytes]:
    """Return a value that changes with any write in `directory` except an append to the WAL."""
    status, header = (directory / DATABASE_FILE).stat(), b""
    with contextlib.suppress(FileNotFoundError), (directory / _WAL).open("rb") as wal_file:
        header = wal_file.read(_WAL_HEADER_BYTES)
    return status.st_mtime_ns, status.st_size, header


def to_npz(arrays: dict[str, Any]) -> memoryview:
    import numpy as np

    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getbuffer()


def from_npz(blob: bytes) -> dict[str, Any]:
    import numpy as np

    return dict(np.load(io.BytesIO(blob), allow_pickle=False))


def _write_metadata(connection: sqlite3.Connection, metadata: dict[str, Any]) -> None:
    rows = [(name, json.dumps(value)) for name, value in metadata.items()]
    connection.executemany("REPLACE INTO facts VALUES (?, ?)", rows)
