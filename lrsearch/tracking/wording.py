"""Rounds and durations in words, for the display and the log."""

from collections import Counter

from lrsearch.core.records import Round, RunInfo
from lrsearch.core.words import counted, listed


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{seconds / 60:.1f} min"


def length(info: RunInfo) -> str:
    epochs = (
        "as many epochs as the budget allows,"
        if info.is_open_ended
        else f"{info.clock.epochs} epochs"
    )
    return f"{epochs} of {info.clock.steps_per_epoch} steps"


def epoch(step: int, info: RunInfo) -> str:
    """Such as "epoch 3/10" or "epoch 0.35/10"."""
    reached = f"{step / info.clock.steps_per_epoch:.2f}".rstrip("0").rstrip(".")
    return f"epoch {reached}" + ("" if info.is_open_ended else f"/{info.clock.epochs}")


def round_line(round: Round, info: RunInfo) -> str:
    where = "probes" if round.phase == "probe" else epoch(round.end, info)
    found = listed(round.winner.branch.values)
    if len(round.outcomes) == 1 and round.phase == "train":  # otherwise the reason has the score
        found += f", {info.objective.monitor} {round.winner.score:.4g}"
    states = Counter(o.state for o in round.outcomes if o.state not in ("won", "lost"))
    counts = [counted(len(round.outcomes), "branch"), *(f"{n} {s}" for s, n in states.items())]
    effort = f"{', '.join(counts)}; {duration(round.seconds)}"
    return f"round {round.index}, {where}: {found}; {round.reason} ({effort})"
