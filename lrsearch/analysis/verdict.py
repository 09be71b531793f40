"""The few sentences that say how a search went."""

from collections.abc import Iterator

from lrsearch.analysis import rows, winners
from lrsearch.analysis.best import best_params, best_path, never_varied, origin, path_text
from lrsearch.core.words import counted, listed, printable
from lrsearch.store.reader import StoredRun

SCREENED = "Rounds' scores are on part of the validation data; the best value is on all of it."
ALL_DATA = "It trained on the training and validation data together, so it has no validation score."


def verdict(run: StoredRun) -> dict[str, str]:
    """A short paragraph under each of the report's opening headings."""
    if not run.commits:
        return {"So far": "No round has finished yet."}
    answers = {"What was tried": _tried(run), "What won": _won(run)}
    answers |= {"What mattered": _mattered(run), "How sure": _sure(run)}
    texts = {question: " ".join(sentences) for question, sentences in answers.items()}
    return {question: text for question, text in texts.items() if text}


def unspent_budget(run: StoredRun) -> str:
    """Why a finished search left more than a run of its budget, if it did."""
    budget = run.study["search"].get("budget")
    if run.progress.status != "finished" or not isinstance(budget, float) or run.info.extension:
        return ""
    if (left := budget - sum(round.steps for round in run.rounds) / run.clock.total) <= 1:
        return ""
    why = "every candidate was settled; a range in search.space would give it more to try"
    if any(round.stop for round in run.rounds):
        why = "the run was stopped early"
    return f"{left:.1f} of {budget:g} runs were not spent, since {why}"


def _tried(run: StoredRun) -> Iterator[str]:
    if probes := winners.bracket(run):
        rates = [outcome.branch.lr for outcome in probes.outcomes]
        yield f"{counted(len(rates), 'short probe')}, from {min(rates):.3g} to {max(rates):.3g}:"
        yield f"{printable(probes.reason)}."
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
    if unspent := unspent_budget(run):
        yield f"Of the budget, {unspent}."


def _won(run: StoredRun) -> Iterator[str]:
    if values := best_params(run):
        moves = "; ".join(path_text(name, path) for name, path in best_path(run).items())
        verb = "trained with" if "lr" in values else "are those of"
        yield f"The returned weights {verb} {listed(values)}{f' ({moves})' if moves else ''}."
    if fixed := never_varied(run):
        yield f"Never varied, so as given: {listed(fixed)}."
    if source := origin(run):
        yield f"They come from {source}."


def _mattered(run: StoredRun) -> Iterator[str]:
    # Imported here, so that `show` does not wait for NumPy.
    from lrsearch.analysis.effects import importances, measure_effects

    if not (ranked := importances(measure_effects(run))):
        return
    if clear := [each for each in ranked if each.clear]:
        counts = (f"{e.dimension} in {e.clear} of {counted(e.moves, 'move')}" for e in clear)
        yield f"Beyond twice the noise: {printable(', '.join(counts))}."
    measured = [each.dimension for each in ranked]
    others = {
        "Within it" if clear else "Within the noise": [
            each.dimension for each in ranked if not each.clear and each.noise is not None
        ],
        "With no measure of the noise": [each.dimension for each in ranked if each.noise is None],
        "Not measured in any fork": [n for n in winners.dimensions(run) if n not in measured],
    }
    yield from (f"{how}: {printable(', '.join(names))}." for how, names in others.items() if names)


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
    if not winners.is_validated(run):
        yield ALL_DATA
    elif run.progress.results.get("test"):
        yield "The search never saw the test data, so the test score is the one to quote."
    else:
        yield "The best value was picked on the validation data, so it is a little optimistic."
