"""The stage that settles the rate, the variant and the other dimensions, a wave at a time.

After its first wave it walks the rate until the best has a worse one on each side. It then tries
other optimizers, the leader's moves and a sampler's draws, for as long as its allowance lasts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lrsearch.controller.judging import Board, Standing, paired_noise
from lrsearch.controller.space import Candidate, Parent, Space, rounded
from lrsearch.controller.stage import Stage, Verdict, steps_of
from lrsearch.core.records import Branch, Values
from lrsearch.core.words import brief

RATIO = 2.0
"""Between neighbouring rates. Half of the best rate costs little, and twice it can be a cliff."""
UNBIASED = 0.3
"""The best rate after this share of a run is the best for all of it. Earlier, it is too high."""
_WAVE = 4
"""A sampler draws so many at once: enough to prune among, and few enough to learn in between."""


def correction(share: float) -> float:
    """The best rate for the whole run, over the best one after this share of it."""
    return math.sqrt(min(1.0, share / UNBIASED))


@dataclass(frozen=True, kw_only=True)
class Race(Stage):
    """A stage whose later candidates follow from the scores so far.

    Attributes:
        halves: Whether the first wave is of contenders, each with its own past.
        spare: The steps for this stage and for taking its runners-up further.
        walks: Whether it may try other rates.
        spares_slow_rates: Whether the pruner is overruled for a rate that is merely slow.
        challengers: Other optimizers, which run once the first wave has had one more rate.
        moves: For each dimension, the changes to try on the leader's values.
        draw: Gives so many candidates around a parent, in the light of the board.
        before: The best that was reached before this stage.
        step_cost: What a branch's step takes from the budget, in any unit.
    """

    space: Space
    halves: bool
    spare: float
    walks: bool
    spares_slow_rates: bool
    challengers: Sequence[Candidate]
    moves: Callable[[Values], Sequence[Sequence[Values]]] | None
    draw: Callable[[Parent, int, Board], Sequence[Candidate]] | None
    before: Standing | None
    step_cost: Callable[[Values], float]

    @property
    def compares(self) -> bool:
        return True

    @property
    def measures_trends(self) -> bool:
        """Branches that differ in more than the rate may learn at very different paces."""
        return self.halves or self.draw is not None or self.space.chooses_optimizer

    @property
    def keeps_only_the_best(self) -> bool:
        return False

    def propose(self, board: Board) -> Sequence[Candidate]:
        if not board.outcomes:
            return self.candidates
        if not board.finishers:
            return ()
        if (left := self.steps_left(board)) < self.length:
            return ()
        rates = self._other_rates(board)[:1]
        challengers = [each for each in self.challengers if not _is_tried(board, each)]
        if rates and not (challengers and len(board.outcomes) > len(self.candidates)):
            return rates
        wave = challengers or self._moves(board) or self._draws(board)
        while steps_of(len(wave), self.length, self.rungs if self.prunes else ()) > left:
            wave = wave[:-1]
        return wave

    def protects(self, board: Board, standing: Standing, leader: Standing) -> bool:
        """A contender is judged by its trend, and a cheap step goes further. A low rate shows its
        worth late, and so does any rate if even the leader has gained nothing yet."""
        branch = standing.branch
        is_contender = self.halves and branch in board.tried[: len(self.candidates)]
        if is_contender or self.step_cost(branch.values) < self.step_cost(leader.branch.values):
            return True
        has_gained = not self.before or leader.loss < self.before.loss
        is_slow = branch.lr < leader.branch.lr or not has_gained
        return self.spares_slow_rates and is_slow and _line(branch) == _line(leader.branch)

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        """On a plateau low rates lead by a hair, but only high ones will ever leave it."""
        is_blind = self._is_blind(standings)

        def is_tied(leader: Standing, other: Standing) -> bool:
            return is_blind and other.loss - leader.loss < 2 * paired_noise(leader, other)

        return board.order(standings, is_tied)

    def decide(self, board: Board) -> Verdict:
        ordered = self._contenders(board)
        if self.select:
            chosen = self.select(ordered)
            ordered.sort(key=lambda standing: standing is not chosen)
        kept, is_blind = ordered[: self._how_many_go_on(board)], self._is_blind(ordered)
        reason = self._reason(board, ordered, len(kept))
        is_open = self.walks and (is_blind or bool(self._beyond(board, kept[0].branch)))
        if not self.walks or self.select or is_blind:
            return Verdict(reason, kept, is_open=is_open)
        rates = [self._rate_for_the_run(board, standing.branch) for standing in kept]
        if rates[0] != kept[0].branch.lr:
            reason += f"; going on at the rate {rates[0]:.3g}"
        return Verdict(reason, kept, [{"lr": rate} for rate in rates], is_open)

    def _is_blind(self, standings: Sequence[Standing]) -> bool:
        """Whether the best of them cannot be told from what was reached before."""
        best = min(standings, key=lambda standing: standing.loss, default=None)
        if not (best and self.before and self.tie and best.step > self.before.step):
            return False
        return abs(self.before.loss - best.loss) < 2 * paired_noise(self.before, best)

    def _leaders(self, board: Board) -> list[Standing]:
        """The best of each variant, of those that differ from the first wave only in the rate."""
        lines = [_line(candidate) for candidate in self.candidates]
        own = [standing for standing in board.finishers.values() if _line(standing.branch) in lines]
        return self._best_of_each_variant(self.order(board, own))

    def _best_of_each_variant(self, ordered: Sequence[Standing]) -> list[Standing]:
        first: dict[str, Standing] = {}
        for standing in ordered:
            first.setdefault(repr(self.space.variant_of(standing.branch.values)), standing)
        return list(first.values())

    def _other_rates(self, board: Board) -> list[Candidate]:
        """For the leader; and for each other contender, whose rate may be what holds it back."""
        if not self.walks:
            return []
        branches = [standing.branch for standing in self._leaders(board)]
        if not self.halves:
            return self._beyond(board, branches[0]) if branches else []
        diverged = (o.branch for o in board.outcomes.values() if o.state == "diverged")
        tried_once = (branch for branch in diverged if len(_rates(board, branch)) == 1)
        lower = (self._sibling(branch, {"lr": branch.lr / 10}) for branch in tried_once)
        again = [each for each in lower if not _is_tried(board, each)]
        return again + [each for branch in branches for each in self._beyond(board, branch)]

    def _beyond(self, board: Board, leader: Branch) -> list[Candidate]:
        """The rates next to the leader's, on each side where none was tried.

        Strides grow in a long walk, and on a plateau, where near rates all look alike.
        """
        rates = _rates(board, leader)
        is_blind = self._is_blind(list(board.finishers.values()))
        stride = RATIO ** max(1 + is_blind, len(rates) - 3)
        wanted = [leader.lr / stride] if leader.lr == min(rates) else []
        wanted += [leader.lr * stride] if leader.lr == max(rates) else []
        siblings = (self._sibling(leader, {"lr": rounded(rate)}) for rate in wanted)
        return [each for each in siblings if not _is_tried(board, each)]

    def _moves(self, board: Board) -> list[Candidate]:
        """For each dimension, the first of the leader's moves that no branch has made."""
        leader, wave = self.order(board, list(board.finishers.values()))[0].branch, []
        for options in self.moves(leader.values) if self.moves else ():
            siblings = (self._sibling(leader, changes) for changes in options)
            wave += [each for each in siblings if not _is_tried(board, each)][:1]
        return wave

    def _draws(self, board: Board) -> list[Candidate]:
        if not (self.draw and (leaders := self._leaders(board))):
            return []
        drawn = self.draw(Parent.of_sibling(leaders[0].branch), _WAVE, board)
        return [each for each in drawn if not _is_tried(board, each)]

    def _sibling(self, branch: Branch, changes: Values) -> Candidate:
        return self.space.child(Parent.of_sibling(branch), changes)

    def _contenders(self, board: Board) -> list[Standing]:
        """Those that may go on, the most promising first."""
        ordered = self.order(board, list(board.finishers.values()))
        if not self.measures_trends:
            return ordered
        # A low rate is behind and gains fast too, but `correction` allows for that already.
        lines = [_line(standing.branch) for standing in ordered]
        ordered = [each for at, each in enumerate(ordered) if lines.index(lines[at]) == at]
        if self._is_blind(ordered):
            return ordered
        cheapest = min(self.step_cost(standing.branch.values) for standing in ordered)
        trust = (
            0.5 if self.halves or self.draw else 0.0
        )  # an optimizer's trend is mostly its rate's

        def outlook(standing: Standing) -> float:
            """The score with half of the gain that its trend predicts. A slow branch is first set
            back to where it was when it had cost as much as the cheapest."""
            slowness = self.step_cost(standing.branch.values) / cheapest - 1
            share = trust * (1 - board.end / board.total) - slowness
            return board.badness(standing) - share * _still_to_gain(board, standing)

        def time_to_catch_up(standing: Standing) -> float:
            """A large or regularized model is behind but gains fast. A stalled one never wins."""
            gain = _still_to_gain(board, standing)
            return (outlook(standing) - outlook(leader)) / gain if gain else math.inf

        leader, *others = sorted(ordered, key=outlook)
        return [leader, *sorted(others, key=time_to_catch_up)]

    def _how_many_go_on(self, board: Board) -> int:
        """The beam, or all that the budget takes to the end of the run."""
        left, rest = self.spare + self.length - board.spent, board.total - board.end
        return max(self.beam, 1 + int(min(left / rest, len(board.finishers)))) if rest else 1

    def _rate_for_the_run(self, board: Board, branch: Branch) -> float:
        """A rate that has won against others is corrected, unless the bound holds it down."""
        variant = self.space.variant_of(branch.values)
        rates = {each.lr for each in board.tried if self.space.variant_of(each.values) == variant}
        factor = correction(board.end / board.total)
        if factor == 1 or len(rates) == 1 or branch.lr == self.space.dimensions["lr"].high:
            return branch.lr
        rate = rounded(branch.lr * factor)
        return float(self._sibling(branch, {"lr": rate}).values["lr"])

    def _reason(self, board: Board, ordered: Sequence[Standing], kept: int) -> str:
        winner, count = ordered[0], len(board.outcomes)
        variant = ", ".join(map(brief, self.space.variant_of(winner.branch.values).values()))
        reason = f"{variant or format(winner.branch.lr, '.3g')} was the best of {count}"
        if any(board.badness(other) < board.badness(winner) for other in ordered):
            reason += " by its trend"
        if self._is_blind(ordered):
            reason = "no branch has got any further, so the highest rate that does no harm goes on"
        if self.select:
            reason = "chosen by the selector"
        if kept > 1:
            reason += f"; {kept} go on"
        if self.halves and kept < len(ordered) and board.end < board.total / 20:
            reason += "; this is early to choose, so try fewer variants or more budget"
        return reason


def _still_to_gain(board: Board, standing: Standing) -> float:
    """By the trend since its last rung, if what is left to gain falls as 1 / steps."""
    earlier = [
        s for rung in board.rungs.values() for s in rung if s.branch.id == standing.branch.id
    ]
    if not earlier:
        return 0.0
    # Over a short stretch a gain is mostly noise, which must not be blown up.
    reach = min(2, earlier[-1].step / (board.end - earlier[-1].step))
    now, first = board.badness(standing), max(map(board.badness, board.starts), default=math.inf)
    # One that is recovering from a blow-up gains fast too, but has gained little since the start.
    return max(0.0, min(reach * (board.badness(earlier[-1]) - now), first - now))


def _line(branch: Branch | Candidate) -> tuple[int | None, Values]:
    """What branches share that differ only in their rate."""
    return branch.parent, branch.values | {"lr": None}


def _rates(board: Board, like: Branch) -> list[float]:
    return [branch.lr for branch in board.tried if _line(branch) == _line(like)]


def _is_tried(board: Board, candidate: Candidate) -> bool:
    return any((b.parent, b.values) == (candidate.parent, candidate.values) for b in board.tried)
