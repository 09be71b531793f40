"""The default strategy: one race from the initial weights, and then the winner alone.

Variants are halved after the race. A study with a `horizon` forks in every round, and one that
lists its candidates forks again in each quarter of the run but the last.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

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
_DRAWS = 16
"""With a sampler, a larger budget is spread over so many more branches."""


def next_stage(search: SearchState) -> Stage:
    history, rounds = search.history, max(1, round(search.steps_left / search.total * _ROUNDS))
    length = round_length(search, _equal_part(search, rounds))
    if search.settings.horizon:
        return fork(search, length, math.ceil(search.steps_left / length))
    if race := (_later_race(search) if history.trained else _first_race(search)):
        return race
    is_planned = history.trained < len(search.settings.planned_lrs)
    if _lists_candidates(search) and history.trained and (rounds > 1 or is_planned):
        return fork(search, length, max(1, rounds - 1))
    return alone(search, length)


def _equal_part(search: SearchState, rounds: int) -> int:
    """The length of equal `rounds` that fill the run. Each ends with an epoch if it can."""
    length, per_epoch = max(1, search.steps_left // rounds), search.clock.steps_per_epoch
    if rounds == 1 or length < per_epoch:
        return length
    return round((search.history.step + length) / per_epoch) * per_epoch - search.history.step


def _usual_share(search: SearchState) -> float:
    total, envelope = search.total, search.clock.envelope
    share = max(6 / math.sqrt(total / search.study.accumulate), _SHORTEST_RACE)
    if share > _LONGEST_RACE or envelope.at(total // 2, total) > 0.75:
        share = _LONGEST_RACE
    return max(share, 1.5 * envelope.warmup)  # in a warm-up the highest rate leads


def _first_race(search: SearchState) -> Race | None:
    """The race from the initial weights, shortened until the budget pays for what it must try."""
    settings, space, count = search.settings, search.space, len(search.parents)
    # In a run that is too short for probes, the race has to cover their ground too.
    lacks_probes = bool(settings.bracket) and not search.history.rounds
    wave = _first_wave(search, ratio := RATIO ** (1 + lacks_probes))
    walks, draws = not settings.lists_rates, _samples(search)
    moves = not (_lists_candidates(search) or settings.sampler)
    # It must try one more rate, and two of the other candidates or all that were asked for.
    # Without `epochs` each move would shorten the run, so moves get only what is left over.
    has_moves = moves and len(space.movable) > 1 and bool(search.study.epochs)
    later = walks * (1 + 2 * lacks_probes)
    later += (draws and settings.branches) or 2 * (draws or has_moves)
    allowance, beam = search.spare, search.beam
    if space.has_variants and count > 1:  # the last two get a halving of their own
        parts = max(2, math.ceil(math.log2(count))) + _lists_candidates(search)
        allowance, beam, later = allowance / parts, max(2, math.ceil(count / 2)), 0

    def fits(length: int) -> bool:
        is_pruned = len(wave) > 2 and count == 1
        first = search.extra_steps(len(wave), length) if is_pruned else (len(wave) - 1) * length
        return first + later * length <= allowance

    # What a budget has beyond the default makes the race longer.
    usual, entrants = search.total * _usual_share(search), max(len(wave) + later, 3 * count)
    wanted = usual + max(0, search.spare - search.total) / (entrants + _DRAWS * draws)
    if not (length := longest(math.ceil(min(wanted, search.total)), fits)):
        return None
    # A race that the budget has shortened favours too high a rate.
    correction = math.sqrt(min(1, length / usual))
    over = length % search.clock.steps_per_epoch  # to end with an epoch saves a validation
    length -= over if 8 * over <= length < search.total else 0
    race = Race(search, length, wave, allowance, search.rungs_in(length), beam)
    return replace(race, walks=walks, ratio=ratio, moves=moves, draws=draws, correction=correction)


def _later_race(search: SearchState) -> Race | None:
    """A halving of the survivors, or the race of an extension."""
    history, parents, forks_again = search.history, search.parents, _lists_candidates(search)
    if len(parents) > 1 and (search.space.has_variants or not forks_again):
        # Each halving gets an equal part of the budget: the fewer are left, the longer they train.
        allowance = search.spare / (math.ceil(math.log2(len(parents))) + forks_again)
        wanted = max(1, search.total // (1 + forks_again) - history.step)
        if not (length := int(min(wanted, allowance / (len(parents) - 1)))):
            return None
        return Race(search, length, parents, allowance, beam=math.ceil(len(parents) / 2))
    is_paid = search.steps_left <= search.spare
    if history.extension and is_paid and not (history.forks or forks_again):
        # A longer run tends to want a lower rate. It has no rungs, where that would always lead.
        lower = search.space.moved(parents[0], {"lr": rounded(parents[0].values["lr"] / RATIO)})
        wave = distinct([lower, parents[0]])
        return Race(search, search.steps_left, wave, search.spare, walks=True)
    return None


def _first_wave(search: SearchState, ratio: float) -> Sequence[Candidate]:
    """The study's candidates, or the variants as they are, or else rates near the probes' result.

    Those are the task's own rate times powers of `ratio`, so that a well chosen one is kept.
    """
    settings, parents = search.settings, search.parents
    if settings.planned_lrs or (_lists_candidates(search) and not search.space.has_variants):
        return search.proposed(parents)
    if search.space.has_variants and len(parents) > 1:
        return parents
    # Among optimizers the favourite, which is the first, gets the rates, and the others one try.
    key = search.space.variant_key
    first = next(each for each in parents if key(each.values) == key(search.roots[0]))
    count = 2 if _samples(search) else settings.branches or 2
    own = search.roots[0]["lr"]
    lowest = math.floor(math.log(first.values["lr"] / own, ratio) - count / 2) + 1
    rates = (rounded(own * ratio**p) if p else own for p in range(lowest, lowest + count))
    wave = distinct([search.space.moved(first, {"lr": rate}) for rate in rates])
    return [*wave, *(each for each in parents if each is not first)]


def _samples(search: SearchState) -> bool:
    """Whether a sampler draws candidates for the race."""
    ranges = (search.space.dimensions[name].is_a_range for name in search.space.movable[1:])
    return not search.settings.lists_rates and (bool(search.settings.sampler) or any(ranges))


def _lists_candidates(search: SearchState) -> bool:
    settings = search.settings
    own = (d for name, d in settings.dimensions.items() if name in search.space.movable)
    lists_moves = not settings.sampler and not all(d.is_a_range for d in own)
    return settings.lists_rates or lists_moves or settings.candidates == "grid"
