"""One long race from the initial weights, halving among its survivors, and then the winner alone.

A study with a `horizon` forks in every round. One that lists its candidates forks again after the
race, in each quarter of the run but the last.
"""

import math
from collections.abc import Sequence
from functools import partial

from lrsearch.controller.eval_schedule import rung_steps
from lrsearch.controller.planner import Planner
from lrsearch.controller.race import RATIO, UNBIASED, Race, correction
from lrsearch.controller.space import Candidate, Parent, distinct, rounded
from lrsearch.controller.stage import LateFork, Stage
from lrsearch.controller.strategies.base import Strategy
from lrsearch.core.records import OPTIMIZER, Values

_ROUNDS = 4
"""Outside a race, a round is about a quarter of the run: the most that going back can lose."""
_SHORTEST_RACE = 0.15
"""As a share of the run. After less, even long runs choose their rate badly."""


class Lookahead(Strategy):
    looks_ahead = True

    def usual_length(self, planner: Planner) -> int:
        """About equal rounds fill what is left of the run. They end with an epoch if they can."""
        rounds = max(1, round(planner.steps_left / planner.total * _ROUNDS))
        length, per_epoch = max(1, planner.steps_left // rounds), planner.clock.steps_per_epoch
        if rounds == 1 or length < per_epoch:
            return length
        return round((planner.history.step + length) / per_epoch) * per_epoch - planner.history.step

    def next_stage(self, planner: Planner) -> Stage:
        history, length = planner.history, planner.length(self.usual_length(planner))
        forks = math.ceil(planner.steps_left / length)
        if self.settings.horizon:
            return _late(planner, planner.fork(length, forks))
        if race := self._race_if_due(planner):
            return race
        is_planned = history.trained < len(self.settings.planned_lrs)
        if self._forks_again(planner) and history.trained and (forks > 1 or is_planned):
            return _late(planner, planner.fork(length, max(1, forks - 1)))
        return planner.alone(length)

    def _race_if_due(self, planner: Planner) -> Race | None:
        history, total, spare = planner.history, planner.total, planner.spare
        is_first, forks_again = not history.trained, self._forks_again(planner)
        is_early = planner.forks_in_mid_run and history.step <= UNBIASED * total
        explores = is_first or (is_early and history.tip.is_open)
        # Few steps tell little, and in a warm-up the highest rate leads even if it is too high.
        share = min(max(6 / math.sqrt(total), _SHORTEST_RACE), UNBIASED)
        length = math.ceil(total * max(share, 1.5 * planner.clock.envelope.warmup))

        if planner.has_variants or (len(planner.parents) > 1 and not (is_first or forks_again)):
            # Each halving gets an equal part, so the fewer are left, the longer they train.
            # The last two need a stage of their own, in which no rate is tried.
            parts = math.ceil(math.log2(len(planner.parents)))
            if (len(planner.parents) - 1) * planner.steps_left <= spare:
                parts = 1  # all of them can go to the end
            explores = is_first or (explores and parts > 1)
            parts = max(parts, 1 + explores) + forks_again
            length = length if explores else total // (1 + forks_again) - history.step
            return self._race(planner, length, spare / parts, explores=explores, halves=True)
        if history.extension and not (history.forks or forks_again) and planner.forks_in_mid_run:
            return self._race(planner, planner.steps_left, spare, explores=True, halves=False)
        if is_first or (explores and not forks_again):
            # Of what a budget has beyond the default, half takes the runners-up further.
            kept_back = 0 if spare <= total or forks_again else (spare - total) / 2
            return self._race(planner, length, spare - kept_back, explores=True, halves=False)
        return None

    def _race(
        self, planner: Planner, longest: int, allowance: float, *, explores: bool, halves: bool
    ) -> Race | None:
        """A race of up to `longest` steps, shortened until the allowance pays for it."""
        history, space, settings = planner.history, planner.space, self.settings
        walks = explores and not settings.lists_rates
        draws = walks and self._samples(planner)
        forks_again, longest = self._forks_again(planner), min(max(1, longest), planner.steps_left)
        # Before the end of the decay, an extension's rungs would always favour its lowest rate.
        is_extension = bool(history.extension) and not halves
        prunes = bool(planner.rungs) and not is_extension
        wave = self._first_wave(planner, longest, halves, is_extension)
        entered = [space.variant_of(candidate.values) for candidate in wave]
        challengers = [p for p in planner.parents if space.variant_of(p.values) not in entered]
        if not planner.study.epochs:  # each would shorten the run, so only the likeliest runs
            challengers = challengers[:1]
        is_pruned_early = prunes and not halves and len(wave) > 2
        moves = explores and not (forks_again or settings.sampler)
        # Without `epochs` each move would shorten the run, so they get only what is left over.
        has_moves = len(space.movable) > 1 and bool(planner.study.epochs)
        # Room for one more rate, and for two of the other candidates or all that were asked for.
        others = (draws and settings.branches) or 2 * (draws or (moves and has_moves))
        later = 0 if halves or is_extension else walks + others + len(challengers)

        def fits(length: int) -> bool:
            return planner.extra(len(wave), length, is_pruned_early) + later * length <= allowance

        length = planner.longest(longest, fits)
        shortest = min(longest, planner.total // 20) if halves else longest
        if not length or (history.trained and length < shortest):
            return None
        length = planner.aligned(length)
        rungs = planner.rungs_in(length) if prunes else []
        before = history.trail[-1:] or history.starts
        return Race(
            length=length,
            candidates=wave,
            allowance=allowance,
            rungs=rungs or rung_steps(0, length, [0.5] if halves or draws else []),
            prunes=prunes,
            beam=max(1 + explores, math.ceil(len(planner.parents) / 2)) if halves else planner.beam,
            space=space,
            halves=halves,
            spare=0 if forks_again else planner.spare,
            walks=walks,
            spares_slow_rates=not settings.names_a_pruner,
            challengers=[space.child(parent, {}) for parent in challengers],
            moves=partial(self._moves, planner) if moves else None,
            draw=planner.draw if draws else None,
            before=min(before, key=lambda standing: standing.loss, default=None),
            step_cost=(lambda values: 1.0) if space.has_variants else planner.step_cost,
        )

    def _first_wave(
        self, planner: Planner, length: int, halves: bool, is_extension: bool
    ) -> Sequence[Candidate]:
        """The contenders as they are, the study's candidates, or rates around the parent's."""
        space, settings, first = planner.space, self.settings, _favourite(planner)
        if halves and not settings.planned_lrs[planner.history.trained :]:
            return [space.child(parent, {}) for parent in planner.parents]
        if self._lists_candidates(planner):
            return planner.propose(3)
        if is_extension:  # a longer run tends to want a lower rate
            factors = [1 / RATIO, 1.0]
        else:
            count = 2 + int(min(max(planner.spare / planner.total - 1, 0), 4))
            count = 2 if self._samples(planner) else settings.branches or count
            step = RATIO ** (1 / math.sqrt(max(1, count // 2)))
            centre = 1 / correction((planner.history.step + length) / planner.total)
            factors = [centre * step ** (place - (count - 1) / 2) for place in range(count)]
        rate = first.values["lr"]
        return distinct([space.child(first, {"lr": rounded(rate * each)}) for each in factors])

    def _moves(self, planner: Planner, values: Values) -> list[list[Values]]:
        """For each dimension with gammas or choices, the values next to these, the likeliest first.

        Weight decay does nothing until its timescale is about the run's length, so it goes there.
        """
        space, found = planner.space, []
        felt = (1 - planner.momentum(values)) / (values["lr"] * planner.total)
        for name in space.movable[1:]:
            if name == "weight_decay" and self.settings.space == "auto" and values[name] < felt / 3:
                found.append([{name: float(f"{felt:.2g}")}])
            elif space.dimensions[name].gammas or space.dimensions[name].choices:
                found.append([{name: option} for option in space.moves(name, values[name])])
        return found

    def _samples(self, planner: Planner) -> bool:
        others = (planner.space.dimensions[name] for name in planner.space.movable[1:])
        return bool(self.settings.sampler) or any(not (d.gammas or d.choices) for d in others)

    def _lists_candidates(self, planner: Planner) -> bool:
        settings = self.settings
        own = (d for name, d in settings.dimensions.items() if name in planner.space.movable)
        lists_moves = not settings.sampler and any(d.gammas or d.choices for d in own)
        return settings.lists_rates or lists_moves or settings.candidates == "grid"

    def _forks_again(self, planner: Planner) -> bool:
        return planner.forks_in_mid_run and self._lists_candidates(planner)


def _favourite(planner: Planner) -> Parent:
    """The first parent; or among optimizers, the first of the choices."""
    if planner.history.trained or not planner.space.chooses_optimizer:
        return planner.parents[0]
    name = (planner.space.dimensions[OPTIMIZER].choices or ())[0]
    return next(parent for parent in planner.parents if parent.values[OPTIMIZER] == name)


def _late(planner: Planner, stage: Stage) -> Stage:
    history = planner.history
    halfway, trail = (history.step + stage.length) / 2, [*history.starts[:1], *history.trail]
    earlier = min(trail, key=lambda standing: abs(standing.step - halfway), default=None)
    warm_up = round(planner.clock.envelope.warmup * planner.total)
    return LateFork(**vars(stage), earlier=earlier, warm_up=warm_up)


STRATEGY = Lookahead
