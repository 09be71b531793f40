"""The moves that are open to a branch, and the bounds that hold whoever proposes them."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lrsearch.config.dimensions import Dimension, check_width, tidy
from lrsearch.config.resolved import plain
from lrsearch.config.search import SearchSettings
from lrsearch.core.envelope import Ramp
from lrsearch.core.errors import StudyError
from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX, Branch, Values, is_root, variant_of

_TINY = 1e-12
"""The least that gammas take a value to, since none could move a zero again."""


@dataclass(frozen=True)
class Candidate:
    """A branch that has no id yet. `gamma` is its rate over the one that its parent had."""

    parent: int | None
    values: Values
    gamma: float = 1.0
    ramp: Ramp | None = None
    draw: dict[str, tuple[Any, str]] = field(default_factory=dict)


def rounded(rate: float) -> float:
    """Three digits, so that a found rate is easy to copy."""
    return float(f"{rate:.3g}")


def spread(width: int) -> tuple[float, ...]:
    """Default gammas: (0.5, 1, 2) for three branches; more are both finer and farther out."""
    side = max(1, width // 2)
    powers = range(-(width // 2), width - width // 2)
    return tuple(rounded(2 ** (power / math.sqrt(side))) for power in powers)


class Space:
    """The rate and the study's other dimensions.

    Those that are `added` are lrsearch's own. `root_keys` cannot change in mid-run.
    """

    def __init__(
        self,
        settings: SearchSettings,
        added: Mapping[str, Dimension] | None = None,
        root_keys: Collection[str] = (),
    ) -> None:
        self.root_keys = tuple(root_keys)
        self.has_variants = any(is_root(name, root_keys) for name in settings.dimensions)
        self.chooses_optimizer = OPTIMIZER in (added or ())
        rate = settings.dimensions.get("lr")
        self.has_default_gammas = not (settings.gammas or rate)
        rate = rate or Dimension(gammas=settings.gammas or spread(3))
        limits = {"low": rate.low or settings.min_lr, "high": rate.high or settings.max_lr}
        others = {n: _bounded(n, d, root_keys) for n, d in settings.dimensions.items() if n != "lr"}
        self.dimensions = {"lr": rate.model_copy(update=limits)} | others | dict(added or {})

    @property
    def bounds(self) -> dict[str, tuple[float | None, float | None]]:
        return {name: (d.low, d.high) for name, d in self.dimensions.items() if not d.choices}

    @property
    def movable(self) -> list[str]:
        """The dimensions that can change in mid-run."""
        return [name for name in self.dimensions if not is_root(name, self.root_keys)]

    def variant_of(self, values: Values) -> Values:
        return variant_of(values, self.root_keys)

    def variant_key(self, values: Values) -> str:
        return repr(self.variant_of(values))

    def probed_as(self, values: Values) -> str:
        """The variant whose probes serve for these values. Muon's steps are scaled to AdamW's."""
        is_muon = self.chooses_optimizer and values[OPTIMIZER] == "muon"
        return self.variant_key(values | {OPTIMIZER: "adamw"} if is_muon else values)

    def roots(self) -> list[Values]:
        """Each combination of the values at the root: three points stand for a range."""
        options = {}
        for name in self.dimensions.keys() - self.movable:
            d = self.dimensions[name]
            if d.gammas and d.start is None:
                raise StudyError.at(("search", "space", name), "needs a start for its gammas")
            options[name] = self.outline(name)
        check_width(math.prod(map(len, options.values())), ("search", "space"))
        names = sorted(options)
        combinations = itertools.product(*(options[name] for name in names))
        return [dict(zip(names, chosen, strict=True)) for chosen in combinations]

    def outline(self, name: str) -> list[Any]:
        """A few values that stand for a dimension. Gammas without a start have none."""
        d = self.dimensions[name]
        if d.choices or d.gammas:
            return self.moves(name, d.start) if d.choices or d.start is not None else []
        return list(dict.fromkeys(self._clamp(name, _along(d, at)) for at in (0, 0.5, 1)))

    def start(self, own: Mapping[str, Any]) -> Values:
        """The values to begin from, given the task's `own`, brought inside the space."""
        values = {}
        for name in self.movable:
            d, key = self.dimensions[name], ("search", "space", name)
            value = plain(own.get(name) if d.start is None else d.start)
            if d.choices:
                values[name] = value if value in plain(d.choices) else plain(d.choices[0])
                continue
            if value is None and not d.gammas:
                value = _along(d, 0.5)
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise StudyError.at(key, f"is {value!r}, not a number: give choices, or a start")
            if d.gammas and value <= 0 and d.low == _TINY:
                raise StudyError.at(key, f"is {value:g}, which no gamma can move: give a start")
            values[name] = self._clamp(name, value)
        return values

    def moves(self, name: str, value: Any, width: int = 3) -> list[Any]:
        """The values that one dimension may take next. A range moves by a quarter either way."""
        d = self.dimensions[name]
        if d.choices:
            return plain(d.choices)
        if d.gammas:
            gammas = spread(width) if name == "lr" and self.has_default_gammas else d.gammas
            moved = [value if gamma == 1 else tidy(value * gamma) for gamma in gammas]
        else:
            moved = [_along(d, _share(d, value) + by) if by else value for by in (-0.25, 0, 0.25)]
        return list(dict.fromkeys(self._clamp(name, each) for each in moved))

    def moved(self, base: Candidate | Branch, changes: Mapping[str, Any]) -> Candidate:
        """A sibling of `base` with these changes, as far as bounds and its variant allow."""
        values = dict(base.values)
        for name, value in changes.items():
            if base.parent is None or not is_root(name, self.root_keys):
                values[name] = self._clamp(name, plain(value))
        gamma = base.gamma * values["lr"] / base.values["lr"]
        return Candidate(base.parent, values, float(f"{gamma:.10g}"))

    def _clamp(self, name: str, value: Any) -> Any:
        d = self.dimensions.get(name)
        if d is None or (d.choices and name != "lr"):
            return value
        low = -math.inf if d.low is None else d.low
        high = math.inf if d.high is None else d.high
        if d.integer:
            return round(min(max(value, low), high))
        return float(min(max(value, low), high))


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Candidates without those that bounds or chance made equal to an earlier one."""
    first: dict[str, Candidate] = {}
    for candidate in candidates:
        first.setdefault(repr((candidate.parent, sorted(candidate.values.items()))), candidate)
    return list(first.values())


def _bounded(name: str, d: Dimension, root_keys: Collection[str]) -> Dimension:
    """Give gammas the limits that the setting has by nature."""
    integer = d.integer or name == "accumulate"
    if name in root_keys and not name.startswith(ROOT_PREFIX):  # such as a width, from 16 to 256
        ends = [d.start] if d.gammas else [d.low, d.high]
        is_whole = all(isinstance(end, int | float) and end % 1 == 0 for end in ends)
        integer |= is_whole and (ends[-1] or 0) > 2
    update: dict[str, Any] = {"integer": integer}
    if d.gammas and d.low is None:
        update["low"] = 1 if integer else _TINY
    return d.model_copy(update=update)


def _along(d: Dimension, share: float) -> float:
    assert d.low is not None and d.high is not None
    return tidy(d.low * (d.high / d.low) ** share if d.log else d.low + (d.high - d.low) * share)


def _share(d: Dimension, value: float) -> float:
    assert d.low is not None and d.high is not None
    if d.log:
        return math.log(value / d.low) / math.log(d.high / d.low)
    return (value - d.low) / (d.high - d.low)
