"""A round in words, for the display, the log and notifications."""

from collections import Counter

from lrsearch.core.records import Round, RunInfo
from lrsearch.core.words import counted, duration, listed, printable, probes_name, what_was_tried


def place(round: Round, step: int, info: RunInfo) -> str:
    """Such as "Round 2, epoch 2.5 of 10" or "Round 1, probes of 20 steps"."""
    if info.script and info.script.takes_whole_runs:
        return f"Round {round.index}, trials of a whole run"
    if round.phase == "probe":
        return f"Round {round.index}, {probes_name(info)} of {counted(round.end, 'step')}"
    reached = f"{step / info.clock.steps_per_epoch:.2f}".rstrip("0").rstrip(".")
    whole = "" if info.is_open_ended else f" of {info.clock.epochs}"
    return f"Round {round.index}, epoch {reached}{whole}"


def round_line(round: Round, info: RunInfo) -> str:
    """What a decided round tried, what it chose, and why."""
    winner, candidates = round.winner, [outcome.branch.values for outcome in round.outcomes]
    reason, values = printable(round.reason), winner.branch.values | round.next_values
    varied = {name for each in candidates for name in values if each.get(name) != values[name]}
    chosen = listed({name: values[name] for name in values if name == "lr" or name in varied})
    if len(candidates) == 1 and round.phase == "train":
        monitor = printable(info.objective.monitor)
        story = f"{reason}. With {chosen}, {monitor} is {winner.score:.4g}"
    else:
        story = f"tried {what_was_tried(candidates)}; {reason}. Chose {chosen}"
    states = Counter(o.state for o in round.outcomes if o.state not in ("won", "lost"))
    effort = [*(f"{count} {state}" for state, count in states.items()), duration(round.seconds)]
    return f"{place(round, round.end, info)}: {story}. ({', '.join(effort)})"
