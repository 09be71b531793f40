"""The one place where the bytes of a user's file become text."""

from charset_normalizer import from_bytes

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(raw: bytes, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding, which is detected unless given. Raises UnicodeDecodeError."""
    if not encoding:
        # Left free, the detector takes short UTF-8 and Windows-1252 texts for rarer encodings.
        match = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0).best()
        encoding = match.encoding if match else "utf_8"  # whose error then shows the bad byte
    return raw.decode(encoding).removeprefix("\ufeff"), encoding
