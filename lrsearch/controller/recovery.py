"""Going back: a round that diverged, or undid the run's progress, is repeated at a lower rate."""

from lrsearch.controller.judging import Board, Standing

_SETBACK = 0.25
"""A round is a setback if it gives back this share of all that the validation loss has gained."""
_DIVISORS = {
    "every branch diverged": (10, 10, 10, 100, 1000, 10_000),
    "the loss rose steeply": (3, 3),
}
"""For each fault, how far each repeat lowers the rate."""


def repeat(board: Board, before: Standing | None, repeats: int) -> tuple[str, float] | None:
    """The round's fault, and what to divide its lowest rate by, after so many `repeats`.

    Setbacks are looked for only if the parent's last standing is given, as `before`.
    """
    diverged, setback = _DIVISORS
    if not board.finishers and any(o.state == "diverged" for o in board.outcomes.values()):
        fault = diverged
    elif before and board.finishers and board.starts and _is_a_setback(board, before):
        fault = setback
    else:
        return None
    divisors = _DIVISORS[fault][repeats:]
    return (fault, divisors[0]) if divisors else None


def _is_a_setback(board: Board, before: Standing) -> bool:
    """The training loss must have risen too, or else the model merely overfits."""
    gained = min(start.loss for start in board.starts) - before.loss
    return gained > 0 and all(
        after.loss - before.loss > _SETBACK * gained and training_gain(before, after) < 0
        for after in board.finishers.values()
    )


def training_gain(before: Standing, after: Standing) -> float:
    """How far the training loss fell; 0 if that is not known."""
    is_known = "train_loss" in before.columns and "train_loss" in after.columns
    return before.columns["train_loss"] - after.columns["train_loss"] if is_known else 0.0
