"""The stage that settles the rate, the variant and the other dimensions, a wave at a time.

After its first wave it walks the rate until the best has a worse one on each side. It then tries
the leader's moves and a sampler's draws, for as long as its allowance lasts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lrsearch.config.dimensions import MAX_BRANCHES
from lrsearch.controller.budget import step_cost
from lrsearch.controller.judging import Board, Standing, paired_noise
from lrsearch.controller.space import Candidate, rounded
from lrsearch.controller.stage import Stage, Verdict
from lrsearch.core.records import Branch, Round, TrainRequest, Values

RATIO = 2.0
"""Between neighbouring rates. Half of the best rate costs little, and twice it can be a cliff."""
_WAVE = 4
"""A sampler draws so many at once: enough to prune among, and few enough to learn in between."""


@dataclass(frozen=True, kw_only=True)
class Race(Stage):
    """A stage whose later candidates follow from the scores so far.

    Attributes:
        walks: Whether it tries other rates, `ratio` apart.
        moves: Whether it tries the values next to the leader's, in the other dimensions.
        draws: Whether it tries a sampler's draws.
        correction: The best rate for the whole run, over the one that wins this race.
    """

    walks: bool = False
    ratio: float = RATIO
    moves: bool = False
    draws: bool = False
    correction: float = 1.0

    has_one_wave = False

    def requests(self) -> list[TrainRequest]:
        """To compare at equal time, a rung's score is set against the end's, on the same data."""
        is_timed = self.search.info.timing is not None
        return [replace(each, partial=False) if is_timed else each for each in super().requests()]

    def propose(self, board: Board) -> Sequence[Candidate]:
        if not board.outcomes:
            return self.candidates
        if not board.finishers or (left := self.steps_left(board) - self.length) < 0:
            return ()
        wave = self._other_rates(board)[:1] or self._moves(board) or self._draws(board)
        while wave and self.search.extra_steps(len(wave), self.length) > left:
            wave = wave[:-1]
        return wave

    def spares(self, board: Board, standing: Standing, leader: Standing) -> bool:
        """A low rate shows its worth late. Variants are dropped only by halving, and optimizers
        under a duration only at equal time."""
        search, branch, key = self.search, standing.branch, self.search.space.variant_key
        if key(branch.values) != key(leader.branch.values):
            return search.space.has_variants or search.info.timing is not None
        is_slow = branch.lr < leader.branch.lr and _line(branch) == _line(leader.branch)
        return is_slow and not search.settings.names_a_pruner

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        """On a plateau low rates lead by a hair, but only high ones will ever leave it."""
        is_on_a_plateau = self._is_on_a_plateau(standings)

        def is_tied(leader: Standing, other: Standing) -> bool:
            return is_on_a_plateau and not _is_clear(leader, other)

        return board.order(standings, is_tied)

    def ranking(self, board: Board) -> list[Standing]:
        """Among variants, only the best of each."""
        ordered = super().ranking(board)
        if len(leaders := self._best_of_each_variant(ordered)) == 1:
            return ordered
        if self.search.info.timing and not self.search.space.has_variants:
            leaders.sort(key=lambda standing: self._at_equal_time(board, standing))
        return leaders

    def decide(self, board: Board) -> Verdict:
        """The rate stays open if it won clearly at an edge, or if nothing was gained."""
        verdict, finishers = super().decide(board), list(board.finishers.values())
        if not self.walks:
            return verdict
        if self._is_on_a_plateau(finishers):
            return replace(verdict, is_open=True)
        winner = verdict.survivors[0]
        alike = (each for each in finishers if _line(each.branch) == _line(winner.branch))
        is_clear = all(_is_clear(winner, each) for each in alike)
        verdict = replace(verdict, is_open=is_clear and bool(self._beyond(board, winner.branch)))
        if self.correction == 1 or self.search.parts.selector:
            return verdict
        rates = [{"lr": self._corrected(board, each.branch)} for each in verdict.survivors]
        return replace(verdict, next_values=rates)

    def _corrected(self, board: Board, branch: Branch) -> float:
        """The rate is corrected if it has won against others, unless `max_lr` holds it down."""
        space = self.search.space
        variant = space.variant_key(branch.values)
        rates = {each.lr for each in board.tried if space.variant_key(each.values) == variant}
        is_chosen = len(rates) > 1 and branch.lr != space.dimensions["lr"].high
        return rounded(branch.lr * self.correction) if is_chosen else branch.lr

    def why(self, board: Board, ordered: Sequence[Standing]) -> str:
        if self._is_on_a_plateau(ordered):
            return "no branch has got any further, so the highest rate that does no harm goes on"
        reason = super().why(board, ordered)
        drops_variants = self.search.space.has_variants and len(ordered) > self.beam
        if drops_variants and board.end < board.total / 20:
            reason += "; this is early to choose, so try fewer variants or more budget"
        return reason

    def _is_on_a_plateau(self, standings: Sequence[Standing]) -> bool:
        """Whether the best of them cannot be told from what was reached before this stage."""
        history = self.search.history
        before = next(iter(history.trail[-1:] or history.starts), None)
        best = min(standings, key=lambda standing: standing.loss, default=None)
        if not (best and before and self.search.settings.tie and best.step > before.step):
            return False
        return abs(before.loss - best.loss) < 2 * paired_noise(before, best)

    def _best_of_each_variant(self, ordered: Sequence[Standing]) -> list[Standing]:
        first: dict[str, Standing] = {}
        for standing in ordered:
            first.setdefault(self.search.space.variant_key(standing.branch.values), standing)
        return list(first.values())

    def _leaders(self, board: Board) -> list[Branch]:
        """The best of each variant, of those that differ from the first wave only in the rate."""
        lines = [_line(candidate) for candidate in self.candidates]
        own = [standing for standing in board.finishers.values() if _line(standing.branch) in lines]
        return [standing.branch for standing in self._best_of_each_variant(self.order(board, own))]

    def _other_rates(self, board: Board) -> list[Candidate]:
        """For the leader, and then for each other variant, whose rate may be what holds it back."""
        if not self.walks:
            return []
        leaders = self._leaders(board)[: None if self.search.space.has_variants else 1]
        diverged = (o.branch for o in board.outcomes.values() if o.state == "diverged")
        tried_once = (branch for branch in diverged if len(_rates(board, branch)) == 1)
        first = (branch for branch in tried_once if branch in board.tried[: len(self.candidates)])
        lower = [c for b in first for c in self._untried(board, b, [{"lr": b.lr / 10}])]
        return lower + [each for leader in leaders for each in self._beyond(board, leader)]

    def _beyond(self, board: Board, leader: Branch) -> list[Candidate]:
        """The rates next to the leader's, on each side where none was tried.

        Strides grow in a long walk, and on a plateau, where near rates all look alike.
        """
        rates = _rates(board, leader)
        is_on_a_plateau = self._is_on_a_plateau(list(board.finishers.values()))
        stride = self.ratio ** max(1, len(rates) + (1 if is_on_a_plateau else -3))
        wanted = [leader.lr / stride] if leader.lr == min(rates) else []
        wanted += [leader.lr * stride] if leader.lr == max(rates) else []
        return self._untried(board, leader, [{"lr": rounded(rate)} for rate in wanted])

    def _moves(self, board: Board) -> list[Candidate]:
        """For each dimension with gammas or choices, the first untried move from the leader."""
        space, leader, wave = self.search.space, self.ranking(board)[0].branch, []
        for name in space.movable[1:] if self.moves else ():
            if not space.dimensions[name].is_a_range:
                options = space.moves(name, leader.values[name])
                wave += self._untried(board, leader, [{name: value} for value in options])[:1]
        return wave

    def _draws(self, board: Board) -> list[Candidate]:
        """The sampler's next candidates. It learns from the open round as from earlier ones."""
        search, drawn = self.search, sum(bool(branch.draw) for branch in board.tried)
        count = min(_WAVE, (search.settings.branches or MAX_BRANCHES) - drawn)
        if not (self.draws and (leaders := self._leaders(board))):
            return []
        context = search.context(count, drawn)
        so_far = Round(context.round, "train", 0, 0, tuple(board.outcomes.values()), ())
        context = replace(context, rounds=[*context.rounds, so_far])
        wave = search.parts.sampler(search.space, [search.space.moved(leaders[0], {})], context)
        return [each for each in wave if not board.has_tried(each)]

    def _untried(self, board: Board, base: Branch, changes: Sequence[Values]) -> list[Candidate]:
        siblings = (self.search.space.moved(base, each) for each in changes)
        return [each for each in siblings if not board.has_tried(each)]

    def _at_equal_time(self, board: Board, standing: Standing) -> float:
        """Its badness when it had cost as much as the quickest, by its trend since the rung."""
        info, now = self.search.info, board.badness(standing)
        own = [s for rung in board.rungs.values() for s in rung if s.branch == standing.branch]
        if not own:
            return now
        slope = max(0, board.badness(own[-1]) - now) / math.log(standing.step / own[-1].step)
        quickest = min(step_cost(info, branch.values) for branch in board.tried)
        return now + slope * math.log(step_cost(info, standing.branch.values) / quickest)


def _is_clear(leader: Standing, other: Standing) -> bool:
    return other.loss - leader.loss >= 2 * paired_noise(leader, other)


def _line(branch: Branch | Candidate) -> tuple[int | None, Values]:
    """What branches share that differ only in their rate."""
    return branch.parent, branch.values | {"lr": None}


def _rates(board: Board, like: Branch) -> list[float]:
    return [branch.lr for branch in board.tried if _line(branch) == _line(like)]
