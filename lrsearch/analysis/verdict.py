"""The few sentences that say how a search went."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lrsearch.analysis import rows, winners
from lrsearch.analysis.best import (
    SHAPED,
    best_params,
    best_path,
    is_rate_shaped,
    never_varied,
    origin,
    path_text,
)
from lrsearch.analysis.tuned import tuned_verdict
from lrsearch.core.records import Objective
from lrsearch.core.words import brief, counted, is_number, joined, listed, printable, what_was_tried
from lrsearch.store.reader import StoredRun

if TYPE_CHECKING:
    from lrsearch.analysis.effects import Effect

SCREENED = "Rounds were scored on a part of the validation data, and the best value on all of it."
ALL_DATA = "It trained on the training and validation data together, so it has no validation score."
_MOST_ROUNDS = 4


def verdict(run: StoredRun) -> dict[str, list[str]]:
    """The sentences under each of the report's opening headings."""
    if not run.commits:
        return {"So far": ["No round has finished yet."]}
    if run.info.script:
        told = {question: [text] for question, text in tuned_verdict(run).items()}
        return told | ({"What mattered": found} if (found := list(_mattered(run))) else {})
    answers = {"What was tried": _tried(run), "What won": what_won(run)}
    answers |= {"What mattered": _mattered(run), "How sure": _sure(run)}
    return {question: found for question, each in answers.items() if (found := list(each))}


def what_won(run: StoredRun, subject: str = "The best weights") -> Iterator[str]:
    """The values that the best weights trained with, and where those weights come from."""
    if values := best_params(run):
        verb = "trained with" if "lr" in values else "are those of"
        shaped = f" (lr is {SHAPED})" if is_rate_shaped(run) else ""
        yield f"{subject} {verb} {listed(values)}{shaped}."
    for name, path in best_path(run).items():
        yield f"On the way: {path_text(name, path)}."
    if source := origin(run):
        yield f"{'They' if values else subject} come from {source}."
    if fixed := never_varied(run):
        yield f"These were never varied, so they are as given: {listed(fixed)}."


def unspent_budget(run: StoredRun) -> str:
    """Why a finished search left more than a run of its budget, if it did."""
    budget = run.study["search"].get("budget")
    is_whole = run.progress.status == "finished" and not (run.info.extension or run.info.script)
    if not is_whole or not isinstance(budget, float):
        return ""
    if (left := budget - sum(round.steps for round in run.rounds) / run.clock.total) <= 1:
        return ""
    why = "every candidate was settled; a range in search.space would give it more to try"
    if any(round.stop for round in run.rounds):
        why = "the run was stopped early"
    return f"{left:.1f} of {budget:g} runs were not spent, since {why}"


def _tried(run: StoredRun) -> Iterator[str]:
    if not (contests := winners.contests(run)):
        yield "Nothing was compared: each round had one branch."
    elif len(contests) > _MOST_ROUNDS:
        candidates = [outcome.branch.values for round in contests for outcome in round.outcomes]
        yield f"{len(contests)} rounds tried {what_was_tried(candidates)}."
    else:
        for round in contests:
            candidates, steps = [o.branch.values for o in round.outcomes], round.end - round.start
            epochs = steps / run.info.clock.steps_per_epoch
            length = f"{epochs:.3g} epochs" if epochs > 1 else counted(steps, "step")
            yield f"Round {round.index} tried {what_was_tried(candidates)}, for {length}."
    states = Counter[str](outcome.state for round in contests for outcome in round.outcomes)
    if early := [f"{states[state]:,} {state}" for state in rows.EARLY_ENDS if states[state]]:
        yield f"Some branches ended early: {joined(early)}."
    if unspent := unspent_budget(run):
        yield f"Of the budget, {unspent}."


def _mattered(run: StoredRun) -> Iterator[str]:
    # Imported here, so that `show` does not wait for NumPy.
    from lrsearch.analysis.effects import by_dimension, measure_effects, measured_by, when

    measured = by_dimension(measure_effects(run))
    for name, rounds in measured.items():
        moves = max(rounds, key=len)  # not by their size, which would pick out chance results
        text = f"{printable(name)}, {when(run, moves[0])}: {_compared(moves, measured_by(run))}"
        if len(rounds) > 1:
            clear = sum(any(effect.is_clear for effect in own) for own in rounds)
            text += f". Over all {len(rounds)} rounds, it made a clear difference in {clear}"
        yield f"{text}."
    varied = (name for name in winners.dimensions(run) if len(winners.tried(run, name)) > 1)
    if others := [printable(name) for name in varied if name not in measured]:
        yield f"No comparable branches show the effect of {joined(others)}."


def _compared(moves: Sequence[Effect], objective: Objective) -> str:
    """Such as "0.002 was clearly worse than 0.004; 0.008 made no clear difference"."""
    reference, groups = brief(moves[0].reference, 3), defaultdict(list)
    for move in sorted(moves, key=lambda move: move.value if is_number(move.value) else 0):
        side = "worse" if objective.badness(move.effect) > 0 else "better"
        if move.noise is None:
            finding = f"scored {side} than {reference}, which may be chance"
        elif move.is_clear:
            finding = f"did clearly {side} than {reference}"
        else:
            finding = f"made no clear difference from {reference}"
        groups[finding].append(brief(move.value, 3))
    return "; ".join(f"{joined(values)} {finding}" for finding, values in groups.items())


def _sure(run: StoredRun) -> Iterator[str]:
    judged = (winners.is_clear(round, errors=2) for round in winners.contests(run))
    if measured := [is_clear for is_clear in judged if is_clear is not None]:
        yield (
            "The two best branches were further apart than twice the noise of the validation data "
            f"in {sum(measured)} of the {counted(len(measured), 'round')} that measured it."
        )
    if winners.was_screened(run):
        yield SCREENED
    if not winners.is_validated(run):
        yield ALL_DATA
    elif run.progress.results.get("test"):
        yield "The search never saw the test data, so the test score is the one to quote."
    else:
        yield "The best value was picked on the validation data, so it is a little optimistic."
