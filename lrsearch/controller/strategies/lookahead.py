"""A few long rounds, scored on mean weights, each of which settles one question.

Left to itself, it chooses the variant or the optimizer (if asked to), the rate, and then the other
dimensions, and stops forking once these are settled. A study that says what its candidates are gets
three forks.
"""

import math

from lrsearch.config.base import Spec
from lrsearch.config.search import STRATEGIES
from lrsearch.controller.factorial import Factorial, untried_moves
from lrsearch.controller.fine_tuning import fine_tuning_race
from lrsearch.controller.forks import ForkScript
from lrsearch.controller.halving import halving_round
from lrsearch.controller.last_fork import last_fork
from lrsearch.controller.optimizer_race import OptimizerRace
from lrsearch.controller.overfitting import overfits
from lrsearch.controller.planner import NARROWEST, ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.rate_race import LONGEST_RACE, SHORTEST_RACE, USUAL_RACE, RateRace, rounded
from lrsearch.controller.selection import NoiseAwareRanking, Ranking, Selector
from lrsearch.controller.space import Space
from lrsearch.controller.strategies.base import Strategy
from lrsearch.core.records import OPTIMIZER, Objective

_ROUNDS = 4
_WIDEST_RACE = 5
_NOISE_OVER_GAIN = 2
_OWN_CANDIDATES = (
    "gammas",
    "planned_lrs",
    "proposer",
    "sampler",
    "selector",
    "horizon",
    "skip_after",
)

# These are shares of the run's length.
_RESERVE = 0.47
"""Searching the rate alone leaves this much of the budget, or this share of it, for going back."""
_SHORTEST_FORK = 0.05
_LAST_FORK = 0.7
"""After this, the rate has decayed too far for a choice to matter."""


class Lookahead(Strategy):
    @property
    def goes_back(self) -> bool:
        return True

    @property
    def screens(self) -> bool:
        return True

    @property
    def halves_variants(self) -> bool:
        """Planned rates, a selector and a horizon each lay out the first rounds themselves."""
        settings = self.settings
        is_laid_out = settings.planned_lrs or settings.selector or settings.horizon
        return not is_laid_out

    def ranking(self, objective: Objective, selector: Selector | None) -> Ranking:
        return NoiseAwareRanking(objective, self.settings.tie, selector)

    def usual_length(self, planner: RoundPlanner) -> int:
        return math.ceil(planner.total / _ROUNDS)

    def lineup(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        space, is_listed = at.space, self._has_own_candidates(at.space)
        if space.has_variants and self.halves_variants and at.has_rival_variants:
            leaves_room = is_listed or len(space.movable) > 1
            may_race = not (self.settings.gammas or space.dimensions["lr"].choices)
            return halving_round(planner, at, may_race=may_race, leaves_room=leaves_room)
        if not at.history.trained and space.chooses_optimizer and not space.has_variants:
            return self._optimizer_race(planner, at)
        if is_listed:
            return self._listed_candidates(planner, at)
        history, lineup = at.history, None
        follows_the_probes = history.rounds and not history.trained
        if at.probes_overshoot and follows_the_probes and (lineup := fine_tuning_race(planner, at)):
            return lineup
        if history.step < _LAST_FORK * planner.total:
            is_open = not history.trained or history.is_rate_open
            lineup = (is_open and self._rate_race(planner, at)) or self._factorial(planner, at)
        if history.extension:
            lineup = lineup or last_fork(planner, at)
        return lineup or self._alone(planner, at)

    def _alone(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        """The winner goes on. Averaging its weights shows how much of its loss is the noise that
        the rate stirs up; if that is far more than it has just gained, the rate is lowered."""
        length, history = planner.even_length(self.usual_length(planner)), at.history
        scores = [*history.lineage_scores[-2:], history.raw_scores]
        if len(losses := [each["valid_loss"] for each in scores if "valid_loss" in each]) == 3:
            before, mean, raw = losses
            noise, gain = raw - mean, abs(before - mean)
            if self.settings.budget_runs != 1 and noise > _NOISE_OVER_GAIN * gain:
                divisor = 2 if noise < 2 * _NOISE_OVER_GAIN * gain else 3
                lower = at.space.child(
                    at.parents[0], {"lr": rounded(at.parents[0].values["lr"] / divisor)}
                )
                reason = "noise outweighed progress, so the rate was lowered"
                return Lineup((), length, ForkScript([lower], reason))
        return Lineup((), length)

    def _has_own_candidates(self, space: Space) -> bool:
        settings = self.settings
        dimensions = (d for name, d in settings.dimensions.items() if name in space.movable)
        is_usual_pruner = isinstance(settings.pruner, Spec) and settings.pruner.name == "auto"
        return (
            any(getattr(settings, key) for key in _OWN_CANDIDATES)
            or any(dimension.gammas or dimension.choices for dimension in dimensions)
            or settings.has_space_function
            or (settings.beam, settings.candidates) != (1, "one_at_a_time")
            or not is_usual_pruner
            or list(settings.rungs) != STRATEGIES["lookahead"]["rungs"]
        )

    def _optimizer_race(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        """The favourite is the first of the choices. Parents come in the order of their probes."""
        first = (at.space.dimensions[OPTIMIZER].choices or ())[0]
        favourite, *others = sorted(
            at.parents, key=lambda parent: parent.values[OPTIMIZER] != first
        )
        # Without `epochs`, each challenger makes the run shorter, so only the likelier one runs.
        challengers = [
            at.space.child(p, {}) for p in others[: 1 if planner.is_open_ended else None]
        ]
        length = min(
            planner.spare / (NARROWEST - 1 + len(challengers)), LONGEST_RACE * planner.total
        )
        if length < 1:
            return Lineup([at.space.child(favourite, {})], planner.steps_left)
        script = OptimizerRace(
            RateRace(at.space, favourite, NARROWEST, at.history.probed_loss, len(challengers)),
            challengers,
            at.step_cost,
        )
        is_timed = len({at.step_cost(parent.values) for parent in at.parents}) > 1
        return Lineup((), planner.aligned(int(length)), script, validates_halfway=is_timed)

    def _rate_race(self, planner: RoundPlanner, at: ForkPoint) -> Lineup | None:
        total, spare = planner.total, planner.spare
        searched = at.history.spent - at.history.step
        routine = (
            spare if planner.is_open_ended else spare - _RESERVE * min(total, spare + searched)
        )
        if len(at.space.movable) > 1 or planner.is_open_ended:  # the rest is better spent there
            routine = min(routine, max(2 * USUAL_RACE * total, routine / 2.5))
        shortest = min(SHORTEST_RACE * total, spare / 2)
        length = int(min(max(routine / 2, shortest), LONGEST_RACE * total, planner.steps_left))
        if length < max(1, _SHORTEST_FORK * total):
            return None
        # During a warm-up the highest rate leads even if it will prove too high.
        if at.history.step + length <= planner.warm_up:
            return Lineup((), planner.warm_up - at.history.step)
        width = max(NARROWEST, 1 + int(min(routine / length, _WIDEST_RACE - 1)))
        return Lineup(
            (),
            planner.aligned(length),
            RateRace(at.space, at.parents[0], width, at.history.probed_loss),
        )

    def _factorial(self, planner: RoundPlanner, at: ForkPoint) -> Lineup | None:
        parent, history, total = at.parents[0], at.history, planner.total
        steps = total * at.pace(parent.values)
        decay = (1 - at.momentum(parent.values)) / (parent.values["lr"] * steps)
        if not history.trained or not (moves := untried_moves(at.space, parent, history, decay)):
            return None
        script = Factorial(at.space, parent, moves)
        spare = planner.spare
        if len(history.lineage_scores) > 1 and overfits(*history.lineage_scores[-2:]):
            spare = max(spare, planner.spare_for_repeats / 2)  # a longer run would be no use
        length = int(min(spare / (script.width - 1), 0.15 * total, planner.steps_left))
        if length < max(1, _SHORTEST_FORK * total):
            return None
        return Lineup((), planner.aligned(length), script)

    def _listed_candidates(self, planner: RoundPlanner, at: ForkPoint) -> Lineup:
        history, length = at.history, planner.length(self.usual_length(planner))
        forks = _ROUNDS - history.forks
        if self.settings.horizon:
            forks = math.ceil(planner.steps_left / length)
        if history.step or forks > 1:
            forks -= 1  # in the last round the rate has decayed too far for a choice to matter
        if self.settings.horizon:
            return planner.at_fixed_length(at.propose, length, forks)
        if planner.warm_up and self._waits_for_the_warm_up(at):
            return Lineup((), min(planner.warm_up, length))
        return planner.at_affordable_length(at.propose, length, forks)

    def _waits_for_the_warm_up(self, at: ForkPoint) -> bool:
        """After probes, the first fork comes once the warm-up is over, since a fork in it would
        only favour the highest rate. Planned rates and variants of the task cannot wait."""
        if at.history.trained or not at.history.rounds or self.settings.planned_lrs:
            return False
        return not any(at.space.variant_of(each.values) for each in at.propose(NARROWEST))


STRATEGY = Lookahead
