"""Going back: a round that diverged, or undid the run's progress, is repeated at a lower rate."""

from dataclasses import replace

from lrsearch.controller.judging import Board, training_gain
from lrsearch.controller.space import Candidate
from lrsearch.controller.state import SearchState
from lrsearch.core.errors import DivergedError, RunError

_SETBACK = 0.25
"""A round is a setback if it gives back this share of all that the validation loss has gained."""


def repeat(search: SearchState, board: Board, repeats: int) -> tuple[str, Candidate] | None:
    """Why the round is forked again after so many `repeats`, and at which lower rate."""
    if not _can_pay(search, board):
        return None
    if not board.finishers and any(o.state == "diverged" for o in board.outcomes.values()):
        fault, divisors = "every branch diverged", [10, 10, 10, 100, 1000, 10_000]
    elif search.looks_ahead and _is_a_setback(search, board):
        fault, divisors = "the loss rose steeply", [3, 3]
    else:
        return None
    if repeats >= len(divisors):
        return None
    lowest = min(board.tried, key=lambda branch: branch.lr)
    lower = search.space.moved(lowest, {"lr": lowest.lr / divisors[repeats]})
    reason = f"{fault}, so the round was forked again at the rate {lower.values['lr']:.3g}"
    return (reason, replace(lower, ramp=lowest.ramp)) if lower.values["lr"] < lowest.lr else None


def nothing_finished(search: SearchState, board: Board) -> RunError:
    where = f"round {len(search.history.rounds) + 1}"
    if any(outcome.state == "failed" for outcome in board.outcomes.values()):
        return RunError(f"No branch of {where} finished: the workers kept failing.")
    lowest = min(branch.lr for branch in board.tried)
    advice = "Look for values that are not finite in the loss or the monitor, or set clip_norm."
    if search.settings.forks and not _can_pay(search, board):
        advice = "The budget leaves no room to try again: raise it, or start at a lower rate."
    return DivergedError(
        f"Every branch of {where} diverged, down to the rate {lowest:.3g}. {advice}"
    )


def _can_pay(search: SearchState, board: Board) -> bool:
    return search.settings.forks and board.spent <= search.budget.spare_for_repeats(search.history)


def _is_a_setback(search: SearchState, board: Board) -> bool:
    """The training loss must have risen too, or else the model merely overfits."""
    if not (board.start and board.finishers and board.starts and search.history.trail):
        return False
    before = search.history.trail[-1]
    gained = min(start.loss for start in board.starts) - before.loss
    return gained > 0 and all(
        after.loss - before.loss > _SETBACK * gained and training_gain(before, after) < 0
        for after in board.finishers.values()
    )
