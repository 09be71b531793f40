"""The records of a run whose code was mended, changed so that its old scores no longer compete."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from lrsearch.core.records import CheckpointRef, EvalResult, Objective, Scores
from lrsearch.store.layout import Commit
from lrsearch.store.reader import StoredRun, up_to_a_checkpoint


def with_new_scores(
    run: StoredRun,
    objectives: Mapping[str, Objective],
    validate: Callable[[StoredRun, str], Scores],
) -> StoredRun:
    """The run with all its rounds marked as outdated, and new scores for the weights that it keeps.

    `validate` scores the weights of a label. Nothing on disk is changed.
    """
    commits = run.commits
    if commits and (commits[-1].round.stop or commits[-1].round.end >= run.clock.total):
        commits = up_to_a_checkpoint(commits[:-1])  # so that the new code has a round to win
    run = replace(run, commits=commits, open_round=None)
    labels = {ref: label for label, ref in run.marks.items()}
    scores = {ref: validate(run, label) for ref, label in labels.items()}
    revised = tuple(_revised(commit, objectives, scores) for commit in commits)
    return replace(run, commits=revised, progress=replace(run.progress, rounds=len(commits)))


def _revised(
    commit: Commit, objectives: Mapping[str, Objective], scores: Mapping[CheckpointRef, Scores]
) -> Commit:
    def rescored(reading: EvalResult) -> EvalResult:
        place = reading.branch, reading.step
        new = {ref.kind: own for ref, own in scores.items() if (ref.branch, ref.step) == place}
        return reading if reading.partial else replace(reading, valid=reading.valid | new)

    marks = {}
    for label, ref in commit.marks.items():
        objective = objectives.get(label, objectives["best"])
        value = scores.get(ref, {}).get(objective.monitor.removeprefix("valid_"))
        # Weights that were kept for a score which cannot be measured again lose their place.
        if value is not None or label.startswith("epoch-"):
            marks[label] = replace(
                ref, value=value, loss=ref.loss and scores.get(ref, {}).get("loss")
            )
    readings = tuple(map(rescored, commit.round.readings))
    round = replace(commit.round, readings=readings, is_outdated=True)
    return replace(commit, round=round, marks=marks)
