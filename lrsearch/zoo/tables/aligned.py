"""Tables whose columns are lined up with spaces, and whose cells may hold spaces or be empty."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from lrsearch.core.errors import InputError
from lrsearch.zoo.tables.sheet import heading

_TITLE_LINES = 100


@dataclass(frozen=True)
class AlignedColumns:
    """`header` is the header's line number, and `cuts` are the positions between columns."""

    header: int
    cuts: Sequence[int]

    @classmethod
    def find(cls, text: str, expected: Collection[str]) -> Self | None:
        """None unless the lines are aligned, and splitting at every space would not do."""
        if "  " not in text or '"' in text or "\t" in text:
            return None
        lines, wanted = text.split("\n"), set(map(heading, expected))
        for index, line in enumerate(lines[:_TITLE_LINES]):
            words = heading(line)
            if "  " in line and not re.search("[,;|]", line) and any(n in words for n in wanted):
                rows = [each for each in lines[index:] if each.strip()]
                if len({len(row.split()) for row in rows}) == 1:
                    return None
                if (cuts := _cuts(*rows)) and wanted & set(map(heading, _cells(line, cuts))):
                    return cls(index + 1, cuts)
        return None

    def with_tabs(self, text: str, start: int, path: Path) -> str:
        """The same lines, with a tab between cells. `start` is the number of the first."""
        lines = text.split("\n")
        for index, line in enumerate(lines):
            if start + index >= self.header and line.strip():
                if any(line[cut : cut + 1].strip() for cut in self.cuts):
                    raise InputError(f"{path}:{start + index}: is not aligned with the header")
                lines[index] = "\t".join(_cells(line, self.cuts))
        return "\n".join(lines)


def _cuts(header: str, *rows: str) -> list[int]:
    """A position in each gap between columns. Empty if the rows are not aligned with the header."""
    filled = np.zeros(max(map(len, (header, *rows))), dtype=bool)
    for row in rows:
        filled[: len(row)] |= np.frombuffer(row.encode("utf-32-le"), np.uint32) != ord(" ")
    marks = "".join("x" if each else " " for each in filled)
    cuts = []
    for space in re.finditer(" +", header.rstrip()):
        gaps = list(re.compile(" +").finditer(marks, *space.span()))
        widest = max(gaps, key=lambda gap: len(gap[0]), default=None)
        if space.start() == 0:  # pandas prints row labels there, two spaces before the first cell
            if labels := re.compile(" *x+  ").match(marks, 0, space.end()):
                cuts.append(labels.end() - 1)
        elif widest:
            cuts.append(widest.start())
        elif len(space[0]) > 1:
            return []
    # A name may hold spaces too. Its words have cells below only one of them.
    for cut in [each for each in cuts if "  " not in header[each - 1 : each + 2]]:
        index = cuts.index(cut)
        if not all(_cells(marks, cuts)[index : index + 2]):
            cuts.remove(cut)
    return cuts


def _cells(line: str, cuts: Sequence[int]) -> list[str]:
    return [line[start:end].strip() for start, end in itertools.pairwise([0, *cuts, None])]
