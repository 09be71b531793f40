"""The `search:` section: a strategy, and the parts that it is made of."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from lrsearch.config.dimensions import MAX_BRANCHES, Dimension, Gammas
from lrsearch.config.envelope_settings import EnvelopeSettings
from lrsearch.config.settings import (
    Code,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Seconds,
    Settings,
    Spec,
    as_list,
    invalid,
    parse_duration,
    spec_or_object,
)
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.records import Kind

PRUNERS = (
    "auto",
    "none",
    "median",
    "percentile",
    "successive_halving",
    "hyperband",
    "threshold",
    "patient",
    "wilcoxon",
)
SAMPLERS = ("random", "tpe", "qmc", "gp")
MAX_EPOCHS = 1_000_000

STRATEGIES: dict[str, dict[str, Any]] = {
    "lookahead": {
        "bracket": True,
        "envelope": "auto",
        "score": "mean",
        "tie": 0.02,
        "budget": 2,
        "rungs": [0.5],
    },
    "greedy": {"rungs": [0.25, 0.5]},
    "pbt": {"envelope": {"name": "wsd", "warmup": 0.1, "decay": 0.5}},
    "fixed": {},
}
"""The default settings of each strategy."""
_FORKING = ("gammas", "planned_lrs", "space", "skip_after", "sampler", "proposer", "bracket")

Width = Annotated[Count, Field(le=MAX_BRANCHES)]
Rates = Annotated[
    tuple[Positive, ...], Field(min_length=1, max_length=MAX_BRANCHES), BeforeValidator(as_list)
]


def _budget(value: Any) -> float | str:
    if found := re.fullmatch(r"(.*?)\s*epochs?", str(value).strip(), re.IGNORECASE):
        if (epochs := TypeAdapter(Positive).validate_python(found[1])) > MAX_EPOCHS:
            raise ValueError(f"should be at most {MAX_EPOCHS:,} epochs, not {value}")
        return f"{epochs:.10g} epochs"
    try:
        runs = float(value)
    except (TypeError, ValueError):
        return f"{TypeAdapter(Positive).validate_python(parse_duration(value)):f}s"
    if not 1 <= runs < float("inf") or isinstance(value, bool):
        raise ValueError(f"is counted in full runs and must be at least 1, not {value}")
    return runs


def _space(value: Any) -> Any:
    if value == "auto":
        return value
    if callable(value) or isinstance(value, str):
        return TypeAdapter(Code).validate_python(value)
    for section in ("model", "data", "optimizer", "loss") if isinstance(value, Mapping) else ():
        keys = value.get(section)
        if isinstance(keys, Mapping) and keys and keys.keys().isdisjoint(Dimension.model_fields):
            message = f"write each key with a dot, as in {section}.{next(iter(keys))}: [...]"
            raise invalid(Fault((section,), message))
    return TypeAdapter(dict[str, Dimension]).validate_python(value)


class Bracket(Settings):
    """Short probes from the initial weights that find the rate to start from."""

    factor: Annotated[Positive, Field(gt=1)] = 3.0
    """The ratio between neighbouring probes' rates."""
    length: Positive | None = None
    """A probe's length in epochs; by default a fortieth of the run."""
    start: Positive = 0.35
    """The share of the probes' best rate to start from, since short runs favour high rates."""
    max_probes: Annotated[Width, Field(ge=3)] = 12


def _bracket(value: Any) -> Bracket | Literal[False]:
    return value is not False and Bracket.model_validate({} if value is True else value)


class SearchSettings(Settings):
    """How branches are proposed, scored, pruned and selected. A strategy sets the defaults."""

    strategy: Literal["lookahead", "greedy", "pbt", "fixed"] = "lookahead"
    gammas: Gammas | None = None
    """Factors on the parent's rate: a list, or {low, high, count, log}."""
    planned_lrs: tuple[Rates, ...] = ()
    """Absolute rates for the first rounds, a list per round."""
    min_lr: Positive = 1e-12
    max_lr: Positive = 1e30
    space: Annotated[Any, AfterValidator(_space)] = None
    """Dimensions beside the rate, by name; or `auto`; or `space(trial, parent)`."""
    candidates: Literal["grid", "one_at_a_time"] = "one_at_a_time"
    sampler: Annotated[Any, spec_or_object(SAMPLERS)] = None
    """An Optuna sampler, which then draws the candidates."""
    proposer: Code | None = None
    """`proposer(parent, context)`: the candidates, each a mapping of changed values."""
    selector: Code | None = None
    """`selector(standings, context)`: the standing that wins."""
    branches: Width | None = None
    """How many rates a fork starts with, or how many a sampler draws; the population of pbt."""
    truncation: Annotated[Fraction, Field(le=0.5)] = 0.25
    """The share of a pbt population that is replaced in each round."""

    budget: Annotated[
        Any, AfterValidator(_budget), WithJsonSchema({"type": ["number", "string"]})
    ] = None
    """A ceiling on cost: in full runs, in epochs (32 epochs), or a duration such as 2h."""
    bracket: Annotated[
        Any, AfterValidator(_bracket), WithJsonSchema({"type": ["boolean", "object"]})
    ] = False
    envelope: EnvelopeSettings = EnvelopeSettings(name="constant")
    horizon: Positive | None = None
    """The length of a round in epochs."""
    score: Kind = "raw"
    """The weights that branches are compared on."""
    tie: NonNegative = 0.0
    """How wide a near-tie is, which goes to the higher rate; 0 for none."""
    beam: Width = 1
    """How many branches of a round are forked from."""
    schedule: Any = None
    """For `fixed`: a schedule to follow, or the path of its JSON file."""
    all_data: bool | None = None
    """For `fixed`: train on the validation data too, and validate nothing."""

    pruner: Annotated[Any, spec_or_object(PRUNERS), Field(validate_default=True)] = "auto"
    rungs: Annotated[tuple[Fraction, ...], Field(max_length=100), BeforeValidator(as_list)] = ()
    """Where in a round branches are compared, as shares of its length."""
    rung_data: Annotated[Positive, Field(le=1)] = 0.25
    """The share of the validation batches that rungs use."""
    skip_after: Count | None = None
    """Skip a round's other candidates once this many in a row were worse than its best."""
    skip_group: Width | None = None
    """How many candidates run together under `skip_after`; by default, none in vain."""
    skip_doubling: bool = False
    """Double `skip_after` while the rate is under `skip_threshold`."""
    skip_threshold: Positive = 1e-4

    patience: Count | None = None
    """Stop after this many epochs with no new best."""
    min_delta: NonNegative = 0.0
    pause: Seconds = 0.0
    """A rest between epochs, to let hardware cool."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"strategy": value}
        if not isinstance(value, dict):
            return value
        given = {key: item for key, item in value.items() if item is not None}
        defaults = STRATEGIES.get(str(given.get("strategy", "lookahead")), {})
        if given.get("planned_lrs"):
            defaults = defaults | {"bracket": False}
        return defaults | value | {key: defaults[key] for key in defaults if key not in given}

    @property
    def forks(self) -> bool:
        """Whether it searches at all. If so, the starting weights compete too."""
        return self.strategy != "fixed"

    @property
    def population(self) -> int:
        """The size of pbt's population, in which each member costs a full run."""
        affordable = math.floor(self.budget_runs or MAX_BRANCHES)
        return min(affordable, self.branches or (affordable if self.budget_runs else 4))

    @property
    def replaced(self) -> int:
        """How many of that population are replaced in each round."""
        return min(self.population - 1, math.ceil(self.population * self.truncation))

    @property
    def dimensions(self) -> dict[str, Dimension]:
        return self.space if isinstance(self.space, dict) else {}

    @property
    def budget_runs(self) -> float | None:
        return self.budget if isinstance(self.budget, float) else None

    @property
    def budget_seconds(self) -> float | None:
        is_duration = isinstance(self.budget, str) and not self.budget_epochs
        return parse_duration(self.budget) if is_duration else None

    @property
    def budget_epochs(self) -> float | None:
        amount, _, unit = str(self.budget).partition(" ")
        return float(amount) if unit == "epochs" else None

    @property
    def has_space_function(self) -> bool:
        return not (self.space is None or self.space == "auto" or isinstance(self.space, dict))

    @property
    def lists_rates(self) -> bool:
        """Whether the study says which rates are tried."""
        rate = self.dimensions.get("lr")
        is_listed = self.gammas or self.planned_lrs or (rate and (rate.gammas or rate.choices))
        return bool(is_listed or self.proposer or self.has_space_function)

    @property
    def names_a_pruner(self) -> bool:
        return not (isinstance(self.pruner, Spec) and self.pruner.name == "auto")

    def for_a_run_of(self, epochs: int | None) -> Self:
        """These settings, with what follows from the study's `epochs`, or from their absence."""
        if epochs and self.budget_epochs:
            if self.budget_epochs < epochs:
                raise invalid(
                    Fault(("search", "budget"), f"is less than one run of {epochs} epochs")
                )
            return self.model_copy(update={"budget": self.budget_epochs / epochs})
        if epochs:
            return self
        if not isinstance(self.budget, str):
            message = "is required, unless search.budget is given as in 32 epochs, or 20min"
            raise invalid(Fault(("epochs",), message))
        if self.strategy != "lookahead":
            raise invalid(Fault(("epochs",), f"is required for the strategy {self.strategy}"))
        if self.envelope.name not in ("auto", "wsd") or self.envelope.final:
            raise invalid(Fault(("search", "envelope"), "needs epochs to be laid out over"))
        return self.model_copy(update={"space": "auto"}) if self.space is None else self

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        faults = []
        if self.min_lr >= self.max_lr:
            faults.append(Fault(("min_lr",), f"must be under max_lr ({self.max_lr:g})"))
        if self.strategy == "fixed" and self.schedule is None:
            message = "does not apply to strategy fixed, which never forks"
            faults += [Fault((key,), message) for key in _FORKING if getattr(self, key)]
        if self.strategy != "fixed" and self.schedule is not None:
            faults.append(Fault(("schedule",), "needs strategy: fixed"))
        if self.all_data and self.schedule is None:
            faults.append(Fault(("all_data",), "needs a schedule to follow: use replay --all-data"))
        if self.gammas and "lr" in self.dimensions:
            faults.append(Fault(("gammas",), "and space.lr both say how the rate moves; keep one"))
        if self.proposer and self.sampler:
            faults.append(Fault(("sampler",), "has no say beside a proposer; keep one"))
        faults += [
            Fault(("planned_lrs", index), f"{rate:g} is not between min_lr and max_lr")
            for index, rates in enumerate(self.planned_lrs)
            for rate in rates
            if not self.min_lr <= rate <= self.max_lr
        ]
        if faults:
            raise invalid(*faults)
        return self

    def refuse_idle_keys(self) -> None:
        """Refuse the keys that are given, but that this search would never read."""
        is_pbt, is_fixed = self.strategy == "pbt", self.strategy == "fixed"
        draws = bool(self.sampler or self.has_space_function)
        idle = {
            "truncation": (not is_pbt, "needs strategy: pbt"),
            "beam": (is_pbt or is_fixed, f"does not apply to strategy {self.strategy}"),
            "candidates": (
                is_pbt or is_fixed or draws or bool(self.proposer),
                "has no say beside a sampler or a proposer, nor under pbt or fixed",
            ),
            "branches": (
                is_fixed or (self.lists_rates and not (draws or is_pbt)),
                "has no say beside listed rates or a proposer, nor under fixed",
            ),
            "skip_group": (not self.skip_after, "needs skip_after"),
            "skip_doubling": (not self.skip_after, "needs skip_after"),
            "skip_threshold": (not self.skip_doubling, "needs skip_doubling"),
            "pruner": (
                self.names_a_pruner and self.pruner != Spec(name="none") and not self.rungs,
                "needs rungs to prune at, such as [0.5]",
            ),
        }
        fields = type(self).model_fields
        given = (key for key in idle if getattr(self, key) != fields[key].default)
        if faults := [Fault(("search", key), idle[key][1]) for key in given if idle[key][0]]:
            raise StudyError(*faults)


def without_search(space: Any) -> dict[str, Any]:
    """A `search:` section with only what it takes to set a run's values again.

    That is `space: auto`, which makes the parameter groups, or the dimensions with an `apply`.
    """
    if not isinstance(space, Mapping):
        return {"space": "auto"} if space == "auto" else {}
    return {"space": {name: dict(each) for name, each in space.items() if dict(each).get("apply")}}


def following(schedule: Any) -> dict[str, Any]:
    """The keywords that make a study train with a schedule."""
    return {"strategy": "fixed", "schedule": schedule}
