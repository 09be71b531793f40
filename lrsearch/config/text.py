"""The one place where the bytes of a user's file become text."""

import io
from typing import IO

from charset_normalizer import from_bytes

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 2**20


def open_text(
    file: IO[bytes], encoding: str | None = None, errors: str = "strict"
) -> io.TextIOWrapper:
    """Read a seekable file as text, in the encoding of its BOM, the given one, or the best fit."""
    # Left free, the detector takes short UTF-8 and Windows-1252 texts for rarer encodings.
    match = from_bytes(_sample(file), cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match and (match.bom or not encoding):
        encoding = match.encoding
    file.seek(0)
    return io.TextIOWrapper(
        file, encoding or "utf_8", errors
    )  # no match: reading shows the bad byte


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is not plain ASCII, so that a large table is never in memory whole."""
    first = block = file.read(_SAMPLE_BYTES)
    while block and block.isascii():
        block = file.read(_SAMPLE_BYTES)
    while not block[-1:].isascii() and (more := file.read(4)):  # do not end inside a character
        block += more
    return block or first
