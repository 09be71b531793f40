"""From the scores of two recipes on the same seeds to a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from scipy import stats

from lrsearch.core.words import counted
from lrsearch.store.verification import CONFIDENCE, Conclusion, SeedPair, Verification

_OPENINGS = {
    "better": "The found schedule is better than the original recipe",
    "worse": "The found schedule is worse than the original recipe",
    "unclear": "There is no clear difference between the found schedule and the original recipe",
}
_ROUNDING = 1e-6
"""Differences that agree to this share of their size are the same but for rounding."""


def judged(verification: Verification) -> Verification:
    """The verification with the means, the interval and the verdict that follow from its pairs."""
    column, pairs = verification.column, verification.pairs
    scored = [(p.found[column], p.original[column]) for p in pairs if p.found and p.original]
    if scored:
        found, original = map(fmean, zip(*scored, strict=True))
        verification = replace(
            verification,
            found=found,
            original=original,
            difference=found - original,
            interval=_interval([one - other for one, other in scored]),
        )
    outcome, reason = _by_scores(verification, scored)
    if len(scored) < len(pairs):
        outcome, reason = _by_divergence(pairs, outcome)
    elif outcome == "better" and column.startswith("valid_"):
        reason += ", though on validation data, which favours the search"
    return replace(verification, outcome=outcome, verdict=f"{_OPENINGS[outcome]}: {reason}.")


def _interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """None if the differences show no spread, which does not mean that they have none."""
    if max(differences) - min(differences) <= _ROUNDING * abs(fmean(differences)):
        return None
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(CONFIDENCE)
    return float(low), float(high)


def _by_scores(
    verification: Verification, scored: Sequence[tuple[float, float]]
) -> tuple[Conclusion, str]:
    if len(scored) < 2:
        return "unclear", "one seed cannot show the noise"
    sign = 1 if verification.direction == "max" else -1
    gains, seeds = [sign * (found - original) for found, original in scored], len(scored)
    wins, losses = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    leaning: Conclusion = "better" if fmean(gains) > 0 else "worse"
    if not (wins or losses):
        return "unclear", f"they scored the same on all {seeds} seeds"
    if len(set(scored)) == 1:
        return leaning, "every seed gave the same two scores, so the noise is unknown"
    if (interval := verification.interval) and not interval[0] <= 0 <= interval[1]:
        return leaning, f"the gap is larger than the noise between {seeds} seeds"
    if seeds in (wins, losses):
        winner = "the schedule" if wins else "the original"
        return "unclear", f"{winner} won on all {seeds} seeds, but it takes more to rule out noise"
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
