"""Decompression and character decoding of text files."""

import itertools
import re
from pathlib import Path

import charset_normalizer
from charset_normalizer.utils import iana_name
from pandas.io.common import get_handle

from jaxhpo.io.text_grid import BLOCK_BYTES, SEPARATORS
from jaxhpo_envs.errors import JaxhpoError

MAX_BYTES = 4 << 30


def read_utf8(path: Path, encoding: str | None, code_page: str) -> tuple[bytes, list[str]]:
    """Return the file `path` decompressed and in UTF-8, and a note if `code_page` was assumed."""
    # An uncompressed file is read in one block, which avoids a copy.
    block_bytes = min(max(path.stat().st_size, BLOCK_BYTES), MAX_BYTES + 1)
    with get_handle(path, "rb", compression="infer", is_text=False) as handles:
        blocks = iter(lambda: handles.handle.read(block_bytes), b"")
        data = b"".join(itertools.islice(blocks, MAX_BYTES // block_bytes + 1))
    if len(data) > MAX_BYTES:
        raise JaxhpoError(f"it holds over {MAX_BYTES >> 30} GiB of text. Save it as Parquet.")
    if encoding:
        return data.decode(encoding).removeprefix("\ufeff").encode(), []
    # Almost any bytes are valid in a code page, so list order overrides the library's ranking.
    encodings = ["utf_8", iana_name(code_page, strict=False), "utf_16"]
    matches = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=1.0)
    match = min(matches, key=lambda candidate: encodings.index(candidate.encoding), default=None)
    if match is None:
        raise JaxhpoError(f"it is not text in UTF-8, UTF-16 or {code_page}. Give its --encoding.")
    if match.encoding != "utf_8" or match.bom:
        data = str(match).encode()
    if b"\0" in data:
        raise JaxhpoError("it holds NUL bytes, so it is not text, or needs its --encoding.")
    if match.encoding.startswith("utf") or not (
        non_ascii := re.search(r"[^\0-\x7f]", text := str(match))
    ):
        return data, []
    prefix = re.split(
        f"[{SEPARATORS}\r\n]", text[max(non_ascii.start() - 20, 0) : non_ascii.start()]
    )[-1]
    example = (
        prefix
        + re.split(f"[{SEPARATORS}\r\n]", text[non_ascii.start() : non_ascii.start() + 20])[0]
    )
    return data, [
        f"The file is not valid Unicode, so it was read in the code page {code_page}. That gives"
        f" {example!r}: if this is wrong, give its --encoding."
    ]
