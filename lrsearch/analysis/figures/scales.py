"""An axis for a dimension's values, which may be numbers, words or lists."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.core.words import brief

_MOST_TICKS = 6


@dataclass(frozen=True)
class Scale:
    """Numbers stand for themselves. Other values stand at 0, 1, 2... in the order given."""

    values: tuple[Any, ...]
    is_numeric: bool
    is_log: bool

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> Self:
        known = winners.distinct(values)
        if not all(map(winners.is_number, known)):
            return cls(tuple(known), is_numeric=False, is_log=False)
        low, high = min(known), max(known)
        return cls(tuple(sorted(known)), True, low > 0 and (name == "lr" or high > 5 * low))

    def place(self, value: Any) -> float:
        return value if self.is_numeric else self.values.index(value)

    def axis(self) -> dict[str, Any]:
        """Plotly's settings. A few values are each given a tick."""
        places = [self.place(value) for value in self.values]
        low, high = (math.log10(p) if self.is_log else p for p in (places[0], places[-1]))
        if self.is_numeric:
            room = max(0.05 * (high - low), 0.15 * self.is_log) or abs(high) / 2 or 1
        else:
            room = 0.4
        axis = style.log_axis(places) if self.is_log else {"type": "linear"}
        if not self.is_numeric or len(places) <= _MOST_TICKS:
            texts = [style.label(brief(value, 3)) for value in self.values]
            axis |= {"tickmode": "array", "tickvals": places, "ticktext": texts}
        return axis | {"range": [low - room, high + room]}
