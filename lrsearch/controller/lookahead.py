"""The default strategy: one race from the initial weights, and then the winner alone.

Variants are halved after the race. A study with a `horizon` forks in every round, and one that
lists its candidates forks again in each quarter of the run but the last.
"""

import math
from collections.abc import Sequence

from lrsearch.controller.forks import alone, fork, longest, round_length
from lrsearch.controller.race import RATIO, Race
from lrsearch.controller.space import Candidate, distinct, rounded
from lrsearch.controller.stage import Stage
from lrsearch.controller.state import SearchState

_ROUNDS = 4
"""Outside a race, a round is about a quarter of the run: the most that going back can lose."""
_SHORTEST_RACE, _LONGEST_RACE = 0.12, 0.3
"""Shares of the run. Early on, too high a rate leads; that matters in a run of few steps, and under
an envelope that is still high in the middle of the run."""


def next_stage(search: SearchState) -> Stage:
    history, rounds = search.history, max(1, round(search.steps_left / search.total * _ROUNDS))
    length = round_length(search, _equal_part(search, rounds))
    if search.settings.horizon:
        return fork(search, length, math.ceil(search.steps_left / length))
    if race := _race_if_due(search):
        return race
    is_planned = history.trained < len(search.settings.planned_lrs)
    if _lists_candidates(search) and history.trained and (rounds > 1 or is_planned):
        return fork(search, length, max(1, rounds - 1))
    return alone(search, length)


def race_length(search: SearchState, entrants: int) -> int:
    """Its usual share of the run, and more if the budget is above the default."""
    total, envelope = search.total, search.clock.envelope
    share = max(6 / math.sqrt(total / search.study.accumulate), _SHORTEST_RACE)
    if share > _LONGEST_RACE or envelope.at(total // 2, total) > 0.75:
        share = _LONGEST_RACE
    share = max(share, 1.5 * envelope.warmup)  # in a warm-up the highest rate leads
    length = total * share + max(0, search.spare - total) / entrants
    return math.ceil(min(length, search.steps_left))


def rates_around(
    search: SearchState, base: Candidate, count: int, ratio: float = RATIO
) -> list[Candidate]:
    """The `count` rates nearest to that of `base`, among the task's own times powers of `ratio`."""
    own = search.roots[0]["lr"]
    lowest = math.floor(math.log(base.values["lr"] / own, ratio) - count / 2) + 1
    rates = (
        rounded(own * ratio**power) if power else own for power in range(lowest, lowest + count)
    )
    return distinct([search.space.moved(base, {"lr": rate}) for rate in rates])


def samples(search: SearchState) -> bool:
    """Whether a sampler draws candidates for the race."""
    ranges = (search.space.dimensions[name].is_a_range for name in search.space.movable[1:])
    return not search.settings.lists_rates and (bool(search.settings.sampler) or any(ranges))


def _equal_part(search: SearchState, rounds: int) -> int:
    """The length of equal `rounds` that fill the run. Each ends with an epoch if it can."""
    length, per_epoch = max(1, search.steps_left // rounds), search.clock.steps_per_epoch
    if rounds == 1 or length < per_epoch:
        return length
    return round((search.history.step + length) / per_epoch) * per_epoch - search.history.step


def _race_if_due(search: SearchState) -> Race | None:
    history, parents, forks_again = search.history, search.parents, _lists_candidates(search)
    variants = len({search.space.variant_key(parent.values) for parent in parents})
    # Each halving gets an equal part of the budget, so the fewer are left, the longer they train.
    halvings = math.ceil(math.log2(len(parents)))
    half = math.ceil(len(parents) / 2)
    if not history.trained and variants > 1 and search.space.has_variants:
        # The last two get a stage of their own, in which no rate is tried.
        return _race(search, search.spare / (max(2, halvings) + forks_again), max(2, half))
    if not history.trained:
        return _race(search, search.spare, search.beam)
    if variants > 1 or (len(parents) > 1 and not forks_again):
        allowance = search.spare / (halvings + forks_again)
        wanted = min(search.total // (1 + forks_again) - history.step, search.steps_left)
        length = int(min(max(1, wanted), allowance / (len(parents) - 1)))
        return (
            Race(search, length, parents, allowance, search.rungs_in(length), half)
            if length
            else None
        )
    if forks_again:
        return None
    if history.extension and not history.forks:
        # A longer run tends to want a lower rate. Before the end of the decay, that always leads.
        lower = search.space.moved(parents[0], {"lr": rounded(parents[0].values["lr"] / RATIO)})
        wave, is_paid = distinct([lower, parents[0]]), search.steps_left <= search.spare
        return Race(search, search.steps_left, wave, search.spare, walks=True) if is_paid else None
    if history.tip.is_open and history.step <= _LONGEST_RACE * search.total:
        return _race(search, search.spare, search.beam)
    return None


def _race(search: SearchState, allowance: float, beam: int) -> Race | None:
    """A race that explores, shortened until the allowance pays for what it is sure to try."""
    settings = search.settings
    # In a run that is too short for probes, the race has to cover their ground too.
    lacks_probes = bool(settings.bracket) and not search.history.rounds
    ratio = RATIO ** (1 + lacks_probes)
    wave = _first_wave(search, ratio)
    walks, draws = not settings.lists_rates, samples(search)
    moves = not (_lists_candidates(search) or settings.sampler)
    are_variants = len({search.space.variant_key(each.values) for each in wave}) > 1
    # Without `epochs` each move would shorten the run, so moves get only what is left over.
    has_moves = moves and len(search.space.movable) > 1 and bool(search.study.epochs)
    # Room for one more rate, and for two of the other candidates or all that were asked for.
    later = walks * (1 + 2 * lacks_probes) + (
        (draws and settings.branches) or 2 * (draws or has_moves)
    )
    if are_variants:
        later = 0 if search.space.has_variants else later + 1

    def fits(length: int) -> bool:
        is_pruned = len(wave) > 2 and not are_variants
        first = search.extra_steps(len(wave), length) if is_pruned else (len(wave) - 1) * length
        return first + later * length <= allowance

    wanted = race_length(search, len(wave) + later + 8 * draws)
    length = longest(wanted, fits)
    if not length or (search.history.trained and length < wanted):
        return None
    # Ending with an epoch saves a validation.
    over = (search.history.step + length) % search.clock.steps_per_epoch
    length -= over if 8 * over <= length < search.steps_left else 0
    rungs = search.rungs_in(length)
    return Race(
        search,
        length,
        wave,
        allowance,
        rungs,
        beam,
        walks=walks,
        ratio=ratio,
        moves=moves,
        draws=draws,
    )


def _first_wave(search: SearchState, ratio: float) -> Sequence[Candidate]:
    """The variants as they are, the study's candidates, or rates around the parent's."""
    settings, parents = search.settings, search.parents
    if settings.planned_lrs or (_lists_candidates(search) and not search.space.has_variants):
        return search.proposed(parents)
    if len(parents) > 1:
        return parents
    return rates_around(search, parents[0], 2 if samples(search) else settings.branches or 2, ratio)


def _lists_candidates(search: SearchState) -> bool:
    settings = search.settings
    own = (d for name, d in settings.dimensions.items() if name in search.space.movable)
    lists_moves = not settings.sampler and not all(d.is_a_range for d in own)
    return settings.lists_rates or lists_moves or settings.candidates == "grid"
