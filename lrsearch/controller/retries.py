"""Going back: a round that diverged, or undid the run's progress, is repeated at a lower rate."""

from dataclasses import dataclass, replace

from lrsearch.controller.round_state import RoundState, Script, Verdict
from lrsearch.controller.space import Parent, Space
from lrsearch.core.protocols import Requests
from lrsearch.core.records import Scores

_AFTER_DIVERGENCE = (1e1, 1e2, 1e3, 1e5, 1e8, 1e12)
_AFTER_A_SETBACK: tuple[float, ...] = (3, 10)
_SETBACK = 0.25
"""A round is a setback if it gives back this share of all that the validation loss has gained."""


@dataclass(frozen=True)
class WithRetries:
    """Plays `script`, and repeats the round from `parent` if need be, as far as the budget allows.

    Setbacks are looked for only if the parent's last scores are given, as `before`.
    """

    script: Script
    space: Space
    parent: Parent
    before: Scores | None = None

    def play(self, round: RoundState) -> Requests[Verdict]:
        verdict = yield from self.script.play(round)
        if self._is_a_setback(round):
            fault, divisors = "the loss rose steeply", _AFTER_A_SETBACK
        elif not round.finishers and any(o.state == "diverged" for o in round.outcomes.values()):
            fault, divisors = "every branch diverged", _AFTER_DIVERGENCE
        else:
            return verdict
        lowest = min((outcome.branch for outcome in round.outcomes.values()), key=lambda b: b.lr)
        tried = lowest.lr
        for divisor in divisors:
            lower = self.space.child(self.parent, lowest.values | {"lr": lowest.lr / divisor})
            if lower.values["lr"] >= tried or not round.can_afford_another():
                break
            tried = lower.values["lr"]
            yield from round.run([replace(lower, ramp=lowest.ramp)])
            verdict = Verdict(f"{fault}, so the round was forked again at the rate {tried:.3g}")
            if round.finishers and not self._is_a_setback(round):
                break
        return verdict

    def _is_a_setback(self, round: RoundState) -> bool:
        """The training loss must have risen too, or else the model merely overfits."""
        start, before = round.starting_point(), self.before or {}
        columns = [standing.columns for standing in round.finishers.values()]
        if not (
            start
            and columns
            and all({"train_loss", "valid_loss"} <= c.keys() for c in (before, *columns))
        ):
            return False
        gained = start.columns.get("valid_loss", before["valid_loss"]) - before["valid_loss"]
        return gained > 0 and all(
            after["valid_loss"] - before["valid_loss"] > _SETBACK * gained
            and after["train_loss"] > before["train_loss"]
            for after in columns
        )
