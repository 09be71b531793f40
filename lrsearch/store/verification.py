"""What `verify` found. It is kept in a folder of its own inside the run's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lrsearch.core.records import Scores
from lrsearch.core.words import brief, counted, printable
from lrsearch.store import files, layout
from lrsearch.store.edits import set_aside
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import writing

log = logging.getLogger(__name__)

CONFIDENCE = 0.95
Conclusion = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class SeedPair:
    """The scores of the two recipes on one seed. A recipe that diverged has none.

    `sample_noise` is the standard error of their gap over samples of data such as the one that was
    scored, as measured on so many `parts` of it.
    """

    seed: int
    found: Scores | None
    original: Scores | None
    fold: int | None = None
    sample_noise: float | None = None
    parts: int = 0


@dataclass(frozen=True)
class Verification:
    """How the found schedule compares with the original recipe.

    Attributes:
        run: Identifies the run, and how far it had come.
        column: The score that is compared, such as "test_loss".
        recipe: The original recipe, in words.
        seeds_change: What differs from one seed to the next, in words.
        found: The mean score of the found schedule, over the pairs in which neither diverged.
        original: The same for the original recipe.
        difference: `found` minus `original`.
        interval: The 95% confidence interval of the difference, for the noise of both the seeds
            and the scored data.
        outcome: Whether the found schedule is "better" or "worse", or that is "unclear".
        verdict: The outcome as a sentence.
        rival: What the verdict calls the original recipe.
        lacks_scheduler: Whether the user's optimizer had a scheduler that the original lacks.
        checksum: Identifies the original recipe and the test data, so that seeds of others
            are not reused.
    """

    run: str
    column: str
    direction: Literal["min", "max"]
    recipe: str
    seeds_change: str
    pairs: tuple[SeedPair, ...] = ()
    found: float | None = None
    original: float | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    outcome: Conclusion = "unclear"
    verdict: str = ""
    rival: str = "the original recipe"
    lacks_scheduler: bool = False
    checksum: int = 0

    def __str__(self) -> str:
        facts = self.facts()
        width = max(map(len, facts))
        lines = [self.verdict, *(f"  {name:{width}}  {fact}" for name, fact in facts.items())]
        return "\n".join(map(printable, lines))

    def facts(self) -> dict[str, str]:
        """What stands behind the verdict, as text under short headings."""
        difference = "unknown" if self.difference is None else f"{self.difference:+.4g}"
        if self.interval:
            low, high = self.interval
            difference += f" ({CONFIDENCE:.0%} interval {low:+.4g} to {high:+.4g})"
        better = "lower" if self.direction == "min" else "higher"
        data = "on the test data, which the search never saw"
        if not self.column.startswith("test_"):
            data = (
                "on the validation data, for lack of test data; that favours the search, which "
                "chose its schedule on the same data"
            )
        return {
            "found": self._scores(self.found, [pair.found for pair in self.pairs]),
            "original": self._scores(self.original, [pair.original for pair in self.pairs]),
            "difference": f"{difference}; {better} is better",
            "original recipe": self.recipe,
            "seeds": f"{counted(len(self.pairs), 'new seed')}; {self.seeds_change}",
            "weights": "each recipe's best by the monitor, validated at the same steps",
            "scored": data,
        }

    def _scores(self, mean: float | None, by_seed: Sequence[Scores | None]) -> str:
        each = ", ".join(brief(s.get(self.column)) if s else "diverged" for s in by_seed)
        return f"{self.column} {brief(mean)} (by seed: {each})"


def identity(runs: Sequence[StoredRun]) -> str:
    """It changes when a run is made longer in its own folder, which outdates its verification."""
    return " ".join(f"{run.info.uid}:{len(run.commits)}" for run in runs)


def read_verification(folder: Path, runs: Sequence[StoredRun]) -> Verification | None:
    """The verification of a folder's run, or of its folds, if they have one as they now are."""
    path = files.inside(folder, layout.VERIFICATION, layout.VERIFICATION_RECORD)
    try:
        stored = files.from_json(Verification, path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        log.warning("%s is damaged and is ignored.", path)
        return None
    return stored if stored.run == identity(runs) else None


def write_verification(folder: Path, verification: Verification) -> None:
    path = files.inside(folder, layout.VERIFICATION, layout.VERIFICATION_RECORD)
    with writing(path.parent):
        path.parent.mkdir(exist_ok=True)
        if path.exists() and not _is_as_written(path):
            log.warning("%s is not as verify wrote it, and is kept as %s.", path, set_aside(path))
        files.write_text(path, _text(verification))


def _is_as_written(path: Path) -> bool:
    try:
        text = path.read_text("utf-8")
        return text == _text(files.from_json(Verification, text))
    except ValueError:
        return False


def _text(verification: Verification) -> str:
    return files.to_json(verification, indent=2) + "\n"
