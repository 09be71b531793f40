"""Rounds and durations in words, for the display and the log."""

from collections import Counter

from lrsearch.core.envelope import Clock
from lrsearch.core.records import Round, RunInfo, Values


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{seconds / 60:.1f} min"


def values(chosen: Values) -> str:
    return ", ".join(
        f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in chosen.items()
    )


def epoch(step: int, clock: Clock) -> str:
    """Such as "epoch 3/10" or "epoch 0.35/10"."""
    reached = f"{step / clock.steps_per_epoch:.2f}".rstrip("0").rstrip(".")
    return f"epoch {reached}/{clock.epochs}"


def round_line(round: Round, info: RunInfo) -> str:
    where, winner = epoch(round.end, info.clock), round.winner
    states = Counter(outcome.state for outcome in round.outcomes)
    left = [f"{n} {state}" for state, n in states.items() if state not in ("won", "lost")]
    counts = ", ".join(
        [f"{len(round.outcomes)} {'branch' if len(round.outcomes) == 1 else 'branches'}", *left]
    )
    alone = (
        f", {info.objective.monitor} {winner.score:.4g}"
        if len(round.outcomes) == 1 and round.phase == "train"
        else ""
    )
    return (
        f"round {round.index}, {'probes' if round.phase == 'probe' else where}: "
        f"{values(winner.branch.values)}{alone}; {round.reason} "
        f"({counts}; {duration(round.seconds)})"
    )
