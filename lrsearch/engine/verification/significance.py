"""From the scores of two recipes on the same seeds to a verdict.

A gap has two kinds of noise: another seed would move it, and so would another sample of test data.
More seeds reduce only the first, so on a small test set the second decides.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pvariance, variance

from scipy import stats

from lrsearch.core.words import counted
from lrsearch.store.verification import CONFIDENCE, Conclusion, SeedPair, Verification

_OPENINGS = {
    "better": "The found schedule is better than {}",
    "worse": "The found schedule is worse than {}",
    "unclear": "There is no clear difference between the found schedule and {}",
}
_NOT_COMPARED = (
    "There is no verdict on your own recipe, since its scheduler is unknown; name it as the "
    "baseline's scheduler."
)
_ROUNDING = 1e-5
"""Scores that agree to this share of their size are the same but for rounding."""


def sample_noise(found: Sequence[float], original: Sequence[float]) -> float | None:
    """The jackknife's standard error of a gap, from both scores without each part of the data."""
    if len(found) != len(original) or len(found) < 2:
        return None
    gaps = [one - other for one, other in zip(found, original, strict=True)]
    return math.sqrt((len(gaps) - 1) * pvariance(gaps))


def judged(verification: Verification) -> Verification:
    """The verification with the means, the interval and the verdict that follow from its pairs."""
    column, pairs = verification.column, verification.pairs
    scored = [(p.found[column], p.original[column]) for p in pairs if p.found and p.original]
    whole = [pair for pair in pairs if pair.found and pair.original]
    unknown = _unknown_noise(whole)
    if scored:
        found, original = map(fmean, zip(*scored, strict=True))
        verification = replace(
            verification,
            found=found,
            original=original,
            difference=found - original,
            interval=None if unknown else _interval([a - b for a, b in scored], whole),
        )
    outcome: Conclusion
    outcome, reason = ("unclear", unknown) if unknown else _by_scores(verification, scored)
    if len(scored) < len(pairs):
        outcome, reason = _by_divergence(pairs, outcome)
    elif outcome == "better" and column.startswith("valid_"):
        reason += ", though on validation data, which favours the search"
    verdict = f"{_OPENINGS[outcome].format(verification.rival)}: {reason}."
    if verification.lacks_scheduler:
        outcome, verdict = "unclear", f"{_NOT_COMPARED} Only a constant rate was tried."
    return replace(verification, outcome=outcome, verdict=verdict)


def _unknown_noise(pairs: Sequence[SeedPair]) -> str:
    """Why there is no noise to judge by, if there is none."""
    if len(pairs) < 2:
        return "one seed cannot show the noise"
    if all(_is_repeat(pairs[0], pair) for pair in pairs):
        return (
            "no seed changed the training, so its noise is unknown; shuffle the training data, or "
            "give a function that makes the task"
        )
    if any(pair.sample_noise is None for pair in pairs):
        return "the scored data cannot be divided, so its noise is unknown; give it more batches"
    return ""


def _is_repeat(one: SeedPair, other: SeedPair) -> bool:
    return all(
        math.isclose(value, (again or {}).get(name, math.nan), rel_tol=_ROUNDING)
        for scores, again in ((one.found, other.found), (one.original, other.original))
        for name, value in (scores or {}).items()
    )


def _interval(gaps: Sequence[float], pairs: Sequence[SeedPair]) -> tuple[float, float] | None:
    """Student's, with Welch's degrees of freedom. None if the gaps show no spread at all."""
    of_seeds = variance(gaps) / len(gaps)
    of_sample = fmean((pair.sample_noise or 0) ** 2 for pair in pairs)
    total, mean, parts = of_seeds + of_sample, fmean(gaps), min(pair.parts for pair in pairs)
    if math.sqrt(total) <= _ROUNDING * abs(mean):
        return None
    freedom = 1 / (
        (of_seeds / total) ** 2 / (len(gaps) - 1) + (of_sample / total) ** 2 / (parts - 1)
    )
    low, high = stats.t.interval(CONFIDENCE, freedom, mean, math.sqrt(total))
    return float(low), float(high)


def _by_scores(
    verification: Verification, scored: Sequence[tuple[float, float]]
) -> tuple[Conclusion, str]:
    sign = 1 if verification.direction == "max" else -1
    gains, seeds = [sign * (found - original) for found, original in scored], len(scored)
    wins, losses = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    if not (wins or losses):
        return "unclear", f"they scored the same on all {seeds} seeds"
    if (interval := verification.interval) and not interval[0] <= 0 <= interval[1]:
        leaning: Conclusion = "better" if fmean(gains) > 0 else "worse"
        return leaning, f"the gap is larger than the noise of {seeds} seeds and of the scored data"
    if seeds in (wins, losses):
        how = "won" if wins else "lost"
        return "unclear", f"the schedule {how} on all {seeds} seeds, but by less than the noise"
    return "unclear", f"the schedule won on {wins} and lost on {losses} of {seeds} seeds"


def _by_divergence(pairs: Sequence[SeedPair], by_scores: Conclusion) -> tuple[Conclusion, str]:
    """Leaving out the seeds on which a recipe diverged flatters it, so it cannot then be ahead."""
    found, original = sum(not p.found for p in pairs), sum(not p.original for p in pairs)
    seeds = counted(len(pairs), "seed")
    if found and original:
        return (
            "unclear",
            f"the schedule diverged on {found} and the original on {original} of {seeds}",
        )
    leaning: Conclusion = "better" if original else "worse"
    loser = "the original" if original else "the schedule"
    reason = f"{loser} diverged on {found + original} of {seeds}"
    is_clear = found + original == len(pairs) or by_scores == leaning
    return leaning if is_clear else "unclear", reason
