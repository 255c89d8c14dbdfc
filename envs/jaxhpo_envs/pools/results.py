"""A worker's large result, which stays pickled until it is needed."""

import contextlib
import io
import pickle
import tempfile
from pathlib import Path
from typing import IO, Any

import cloudpickle


class SerializedResult:
    """Pickled `content`, sent as a file in `directory` or, if that is None, as bytes.

    A file avoids several copies in memory. The receiver opens and unlinks it, so it exists exactly
    as long as this object.
    """

    def __init__(self, content: Any, directory: str | None) -> None:
        self._file: IO[bytes] = (
            tempfile.NamedTemporaryFile(dir=directory, delete=False) if directory else io.BytesIO()  # noqa: SIM115
        )
        try:
            cloudpickle.dump(content, self._file)
            self._file.flush()
        except BaseException:
            self.discard()
            raise
        self.n_bytes = self._file.tell()

    def open(self) -> Any:
        self._file.seek(0)
        return pickle.load(self._file)

    def discard(self) -> None:
        if not isinstance(self._file, io.BytesIO):
            Path(self._file.name).unlink(missing_ok=True)

    def __getstate__(self) -> tuple[int, str | bytes]:
        file = self._file
        return self.n_bytes, file.getvalue() if isinstance(file, io.BytesIO) else file.name

    def __setstate__(self, state: tuple[int, str | bytes]) -> None:
        self.n_bytes, source = state
        self._file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115
        with contextlib.suppress(OSError):
            self.discard()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._file.close()
