"""What a search decides and measures. These records are the run folder's format."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.script_facts import ScriptFacts

Values = dict[str, Any]
"""A branch's hyperparameters by name, as JSON values. "lr" is always among them."""

Scores = dict[str, float]
"""The loss, its components and the metrics by name. A value that was not finite is left out."""

Kind = Literal["raw", "mean", "ema"]
"""Which of a branch's weights: those it trains, their mean over a window, their moving average."""

Direction = Literal["min", "max"]
Columns = Mapping[str, Direction | None]
"""The history's score columns, each with the way in which it improves, if that is known."""

Phase = Literal["probe", "train"]
State = Literal["won", "lost", "pruned", "skipped", "diverged", "failed", "running"]
Status = Literal["running", "finished", "interrupted", "failed"]

ROOT_PREFIX = "task."
"""Values named so are arguments of the task factory, which cannot change in mid-run."""

OPTIMIZER = "optimizer.name"
"""Under `optimizer: auto`, each optimizer is a variant of the task, named by this value."""

FEWEST_RUNG_BATCHES = 8
"""A validation on part of the data uses at least so many batches."""


def is_root(name: str, root_keys: Collection[str] = ()) -> bool:
    """Whether a value is chosen at the root, since it cannot change in mid-run.

    Some names say so themselves. Whether `model.width` does depends on the model, so each run
    records its `root_keys`.
    """
    return name in root_keys or name == OPTIMIZER or name.startswith(ROOT_PREFIX)


def variant_of(values: Values, root_keys: Collection[str]) -> Values:
    """Those of a branch's values that say which variant of the task it trains."""
    return {name: values[name] for name in sorted(values) if is_root(name, root_keys)}


def direction_of(name: str = "", metric: Any = None) -> Direction | None:
    """A score is declared a loss by the name `loss` or `..._loss`; a metric knows its own way."""
    if name == "loss" or name.endswith("_loss"):
        return "min"
    rises = getattr(metric, "higher_is_better", None)
    return None if rises is None else "max" if rises else "min"


@dataclass(frozen=True)
class Objective:
    """The history column that is monitored (such as "valid_loss"), and which way is better."""

    monitor: str = "valid_loss"
    direction: Direction = "min"

    def value(self, result: "EvalResult", kind: Kind) -> float | None:
        return result.columns(kind).get(self.monitor)

    def badness(self, value: float) -> float:
        """`value`, turned so that lower is always better."""
        return value if self.direction == "min" else -value

    def best_of(self, result: "EvalResult") -> tuple[Kind, float] | None:
        """The best kind of weights in a result on the whole validation data, and its value."""
        if result.partial or result.fault or result.step == 0:
            return None
        found = [(k, v) for k in result.valid if (v := self.value(result, k)) is not None]
        return min(found, key=lambda pair: self.badness(pair[1]), default=None)


@dataclass(frozen=True)
class Branch:
    """One child of a snapshot. With no `parent` it starts from the initial weights.

    `draw` is what an Optuna sampler chose for it: by parameter, the value and its distribution.
    """

    id: int
    parent: int | None
    values: Values
    gamma: float = 1.0
    ramp: Ramp | None = None
    draw: dict[str, tuple[Any, str]] = field(default_factory=dict)

    @property
    def lr(self) -> float:
        return self.values["lr"]


@dataclass(frozen=True)
class TrainRequest:
    """Train these branches up to step `until`, and validate these `kinds` of their weights.

    A request never crosses the end of an epoch. A `partial` one uses a part of the validation data.
    One that `closes` a history row restarts the training loss and metrics. `window` holds the steps
    over which mean weights are being gathered.
    """

    branches: tuple[int, ...]
    until: int
    kinds: tuple[Kind, ...] = ()
    partial: bool = False
    closes: bool = True
    window: tuple[int, int] | None = None


@dataclass(frozen=True)
class EvalResult:
    """One branch at the end of one request.

    `rates` are what the optimizer's groups really used in the last step. `batch_losses` are the
    validation losses batch by batch, for paired comparisons; committed rounds keep
    those of the starting weights, and for a fork a few pooled means where a branch ended.
    """

    branch: int
    step: int
    train: Scores = field(default_factory=dict)
    valid: dict[Kind, Scores] = field(default_factory=dict)
    partial: bool = False
    closes: bool = True
    window: tuple[int, int] | None = None
    rates: tuple[float, ...] = ()
    rates_are_set: bool = False
    """Whether a callback, or other code of the user's, has set a rate in this lineage."""
    fault: Literal["diverged", "failed"] | None = None
    wants_stop: bool = False
    batch_losses: dict[Kind, tuple[float, ...]] = field(default_factory=dict)

    def columns(self, kind: Kind) -> Scores:
        train = {f"train_{name}": value for name, value in self.train.items()}
        return train | {f"valid_{name}": value for name, value in self.valid.get(kind, {}).items()}


@dataclass(frozen=True)
class Outcome:
    """How a branch's round ended: the steps it took, and the last score it was judged by."""

    branch: Branch
    state: State
    steps: int
    score: float | None = None


@dataclass(frozen=True)
class Round:
    """One fork and its outcome. Rounds count from 1 and cover steps `start` to `end`.

    `survivors` are the branches that the next round may fork from, the winner first. `margin` is
    the gap in validation loss between the two best finishers, and `noise` its standard error
    over paired batches. `stop` says why the search ends early, if it does. The winner goes on with
    `next_values` in place of its own. `is_open` says that the round did not settle the rate.

    `rival_values` are the `next_values` of the other survivors. After probes, `next_values` and
    `rival_values` are the values that each probed variant starts from, the best first.

    A round `is_outdated` if the user's code has changed since. Its scores are then no longer to be
    compared with those of later rounds.
    """

    index: int
    phase: Phase
    start: int
    end: int
    outcomes: tuple[Outcome, ...]
    readings: tuple[EvalResult, ...]
    survivors: tuple[int, ...] = ()
    reason: str = ""
    margin: float | None = None
    noise: float | None = None
    stop: Literal["patience", "callback"] | None = None
    seconds: float = 0.0
    next_values: Values = field(default_factory=dict)
    is_open: bool = False
    rival_values: tuple[Values, ...] = ()
    is_outdated: bool = False

    @property
    def steps(self) -> int:
        """What the round cost."""
        return sum(outcome.steps for outcome in self.outcomes)

    @property
    def winner(self) -> Outcome:
        return self.outcome(self.survivors[0])

    def outcome(self, branch: int) -> Outcome:
        return next(outcome for outcome in self.outcomes if outcome.branch.id == branch)


@dataclass(frozen=True)
class CheckpointRef:
    """Where some weights came from: enough to replay to them.

    `value` is their score, and `loss` their validation loss, if that is to break ties of the score.
    """

    round: int
    branch: int
    step: int
    kind: Kind
    value: float | None
    window: tuple[int, int] | None = None
    loss: float | None = None


@dataclass(frozen=True)
class Choice:
    """What an `auto` setting came to, and why."""

    value: Any
    reason: str


@dataclass(frozen=True)
class Timing:
    """What a run whose length is a duration was planned from. A resume measures nothing anew.

    `step_seconds` is the time of a step with its share of validation, by variant.
    """

    setup_seconds: float
    step_seconds: dict[str, float]

    @staticmethod
    def key(variant: Values) -> str:
        return ", ".join(map(str, variant.values()))


@dataclass(frozen=True)
class Variant:
    """One combination of the values that are searched at the root.

    `about` holds the entries of its task's `about` that differ from the first variant's. It
    `borrows_loaders` from that one if its own would split the data differently.
    """

    values: Values
    steps_per_epoch: int
    about: dict[str, Any] = field(default_factory=dict)
    borrows_loaders: bool = False


@dataclass(frozen=True)
class Extension:
    """A run that makes a finished one longer.

    `origin` is the uid of that run, whose `rounds` rounds are this one's first. It goes on from the
    winner of round number `after`, at `step`.
    """

    origin: str
    rounds: int
    after: int
    step: int


@dataclass(frozen=True)
class RunInfo:
    """What is known of a run before its first step.

    `start` holds the values that the search began from, and `bounds` their limits. `about`
    describes built-in data, and the user is shown the `notes` before training. `fingerprint`
    identifies the task, so that a resume can refuse another one.
    `study_dirs` are where the study's relative paths may start: seen from the run folder, then
    absolute.
    """

    name: str
    strategy: str
    clock: Clock
    objective: Objective
    start: Values
    bounds: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    choices: dict[str, Choice] = field(default_factory=dict)
    class_to_index: dict[str, int] | None = None
    about: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    fingerprint: dict[str, Any] = field(default_factory=dict)
    study_dirs: tuple[str, ...] = ()
    fold: int | None = None
    uid: str = ""
    created: str = ""
    timing: Timing | None = None
    extension: Extension | None = None
    script: ScriptFacts | None = None
    """For a run of `tune`, whose branches are launches of a command."""
    pretrained: bool = False
    borrowed_from: Values = field(default_factory=dict)
    """For a replay of a variant that had another one's loaders: that other one."""
    is_open_ended: bool = False
    """Whether the run has a budget in place of `epochs`. Its `clock` is then only a limit."""
    keys_set_by_task: tuple[str, ...] = ()
    """The study keys for which the task has values of its own, as a framework's does."""
    root_keys: tuple[str, ...] = ()
    variants: tuple[Variant, ...] = ()
    """If their batch sizes differ, `clock` and all records count in steps of the smallest."""

    def variant_of(self, values: Values) -> Values:
        return variant_of(values, self.root_keys)

    def steps_per_epoch_of(self, values: Values) -> int:
        """The batches in an epoch of a branch with these values."""
        return self._variant(values).steps_per_epoch

    def about_of(self, values: Values) -> dict[str, Any]:
        """The description of built-in data for a branch with these values."""
        return self.about | self._variant(values).about

    def borrows_loaders(self, values: Values) -> bool:
        """Whether a branch with these values gets the loaders of another variant: the first."""
        is_first = self.variant_of(values) == self.variant_of(self.start)
        return bool(self.borrowed_from) or (not is_first and self._variant(values).borrows_loaders)

    def lender_to(self, values: Values) -> Values:
        """The variant whose loaders a branch with these values gets. Empty if it has its own."""
        lender = self.borrowed_from or self.variant_of(self.start)
        return lender if self.borrows_loaders(values) else {}

    def _variant(self, values: Values) -> Variant:
        own = self.variant_of(values)
        borrows = any(each.borrows_loaders for each in self.variants)
        usual = Variant(own, self.clock.steps_per_epoch, borrows_loaders=borrows)
        return next((each for each in self.variants if each.values == own), usual)
