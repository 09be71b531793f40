"""The few sentences that say how a search went."""

from collections.abc import Iterator

from lrsearch.analysis import rows, winners
from lrsearch.core.words import counted, listed, printable
from lrsearch.store.reader import StoredRun

SCREENED = "Rounds' scores are on part of the validation data; the best value is on all of it."


def verdict(run: StoredRun) -> dict[str, str]:
    """A short paragraph under each of the report's opening headings."""
    if not run.commits:
        return {"So far": "No round has finished yet."}
    answers = {"What was tried": _tried(run), "What won": _won(run), "How sure": _sure(run)}
    return {question: " ".join(sentences) for question, sentences in answers.items()}


def _tried(run: StoredRun) -> Iterator[str]:
    if probes := winners.bracket(run):
        rates = [outcome.branch.lr for outcome in probes.outcomes]
        yield f"{counted(len(rates), 'short probe')}, from {min(rates):.3g} to {max(rates):.3g}."
    if forks := winners.forks(run):
        outcomes = [outcome for round in forks for outcome in round.outcomes]
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.branch.values)
        states = [outcome.state for outcome in outcomes]
        early = ", ".join(f"{states.count(s):,} {s}" for s in rows.EARLY_ENDS if s in states)
        yield (
            f"{counted(len(forks), 'fork')} into {counted(len(outcomes), 'branch')}, over "
            f"{printable(', '.join(names))}{f' ({early})' if early else ''}."
        )
    elif winners.lineage(run):
        yield "Training never forked."


def _won(run: StoredRun) -> Iterator[str]:
    if probes := winners.bracket(run):
        yield f"Among the probes, {printable(probes.reason)}."
    if path := [outcome.branch.values for _, outcome in winners.lineage(run)]:
        if all(values == path[0] for values in path):
            yield f"The winning lineage stayed at {listed(path[0])}."
        else:
            yield f"The winning lineage went from {listed(path[0])} to {listed(path[-1])}."
    for round in winners.forks(run)[-1:]:
        yield f"The last fork went to branch {round.survivors[0]} ({printable(round.reason)})."


def _sure(run: StoredRun) -> Iterator[str]:
    probes = winners.bracket(run)
    if probes and (is_clear := winners.is_clear(probes)) is not None:
        how = "more" if is_clear else "less"
        yield f"The best probe led by {how} than the validation noise."
    measured = [c for round in winners.forks(run) if (c := winners.is_clear(round)) is not None]
    if measured:
        rest = "" if all(measured) else "; the others were near-ties"
        yield (
            f"In {sum(measured)} of {counted(len(measured), 'fork')} the two best branches were "
            f"further apart than the noise{rest}."
        )
    if winners.was_screened(run):
        yield SCREENED
    if run.progress.results.get("test"):
        yield "The search never saw the test data, so the test score is the one to quote."
    else:
        yield "The best value was picked on the validation data, so it is a little optimistic."
