"""The dimensions that a search moves in."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from lrsearch.config.settings import Code, Count, Number, Positive, Settings, as_list
from lrsearch.core.errors import Key, StudyError

MAX_BRANCHES = 1000


class GammaRange(Settings):
    """`count` gammas from `low` to `high`, both included."""

    low: Positive
    high: Positive
    count: Annotated[Count, Field(ge=2, le=MAX_BRANCHES)]
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_order(self.low, self.high)
        return self

    def expand(self) -> list[float]:
        shares = [index / (self.count - 1) for index in range(self.count)]
        if self.log:
            return [tidy(self.low * (self.high / self.low) ** share) for share in shares]
        return [tidy(self.low + (self.high - self.low) * share) for share in shares]


def check_width(count: int, key: Key) -> None:
    if count > MAX_BRANCHES:
        message = f"makes {count:,} branches in a round; the limit is {MAX_BRANCHES:,}"
        raise StudyError.at(key, message)


def tidy(number: float) -> float:
    """Drop the dust that arithmetic leaves, so that equal values compare equal."""
    return float(f"{number:.14g}")


def _check_order(low: float | None, high: float | None) -> None:
    if low is not None and high is not None and low >= high:
        raise ValueError(f"the bounds are the wrong way round: low {low:g} is not under {high:g}")


def _gammas(value: Any) -> Any:
    gammas = GammaRange.model_validate(value).expand() if isinstance(value, dict) else value
    if len(gammas := as_list(gammas)) > MAX_BRANCHES:
        raise ValueError(f"a round has at most {MAX_BRANCHES} branches, not {len(gammas)}")
    return gammas


Gammas = Annotated[
    tuple[Positive, ...],
    Field(min_length=1),
    BeforeValidator(_gammas),
    WithJsonSchema({"type": ["array", "object", "number"]}),
]


class Dimension(Settings):
    """One hyperparameter. It moves by `gammas`, over `choices`, or else from `low` to `high`."""

    gammas: Gammas | None = None
    """Factors on the parent's value, kept between `low` and `high`."""
    choices: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None
    low: Number | None = None
    high: Number | None = None
    log: bool = False
    """Whether a range is searched on a log scale."""
    integer: bool = False
    start: Any = None
    """The value to begin from, in place of the task's own."""
    apply: Code | None = None
    """`apply(state, value)`, for a setting that lrsearch cannot reach by its name."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"choices": value} if isinstance(value, list | tuple) else value

    @property
    def is_a_range(self) -> bool:
        return not (self.gammas or self.choices)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_order(self.low, self.high)
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        if self.choices and (self.gammas or bounds):
            raise ValueError("choices go with neither gammas nor bounds")
        if not (self.choices or self.gammas or len(bounds) == 2):
            raise ValueError("give gammas, choices, or both low and high")
        if self.log and any(bound <= 0 for bound in bounds):
            raise ValueError("a log range needs bounds above 0")
        if not _is_plain([self.start, *(self.choices or ())]):
            raise ValueError(
                "values must be numbers, text, lists or mappings, to be stored with the run"
            )
        return self


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
