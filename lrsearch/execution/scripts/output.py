"""A trial's output: its end, for errors, and the scores in it."""

import math
import re
import textwrap
from pathlib import Path

from lrsearch.config.secrets import scrub
from lrsearch.core.words import printable

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(r"(?<![\w.])[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan\b|inf\b)", re.IGNORECASE)
"""Also inside `tensor(0.25)`, `np.float32(0.25)` or `95%`."""
_TAIL_BYTES, _TAIL_LINES, _LINE_LENGTH = 8000, 20, 300


class TrialOutput:
    """Reads the file that gets the script's standard output and standard error."""

    def __init__(self, path: Path, pattern: str | None) -> None:
        self.path, self._pattern = path, re.compile(pattern) if pattern else None
        self._read_to = 0

    def new_scores(self, has_ended: bool = False) -> list[float]:
        """Those in the lines that have been finished since the last call."""
        if not self._pattern:
            return []
        with self.path.open("rb") as file:
            file.seek(self._read_to)
            data = file.read()
        if not has_ended:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._read_to += len(data)
        texts = (text for line in _lines(data) for text in self._pattern.findall(line))
        numbers = map(_NUMBER.search, texts)
        return [float(number[0]) for number in numbers if number]

    def tail(self) -> str:
        """The end of a message about the script."""
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - _TAIL_BYTES))
            shown = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in file.read().split(b"\n"))
        lines = [line for line in _lines(b"\n".join(shown)) if line.strip()][-_TAIL_LINES:]
        if not lines:
            return " It printed nothing."
        text = "\n".join(printable(scrub(line.expandtabs()))[:_LINE_LENGTH] for line in lines)
        return f" Its output ended with:\n\n{textwrap.indent(text, '    ')}"


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _lines(data: bytes) -> list[str]:
    return _COLOURS.sub("", data.decode("utf-8", "replace")).splitlines()
