"""The script of a training round: the order in which its candidates run."""

from collections.abc import Sequence
from dataclasses import dataclass

from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.space import Candidate
from lrsearch.core.protocols import Requests


@dataclass(frozen=True)
class ForkScript:
    """Runs the candidates side by side, or in turn if `skip_after` is set.

    `reason` explains a round that has nothing to choose from.
    """

    candidates: Sequence[Candidate]
    reason: str | None = None
    skip_after: int = 0
    skip_group: int | None = None

    def play(self, round: RoundState) -> Requests[Verdict]:
        yield from self._in_turn(round) if self.skip_after else round.run(self.candidates)
        return Verdict(self.reason)

    def _in_turn(self, round: RoundState) -> Requests[None]:
        """Skip the remaining candidates once `skip_after` in a row were not the best so far.

        Without a `skip_group`, as many run together as are sure to be needed.
        """
        waiting, seen, worse = list(self.candidates), set(), 0
        while waiting and worse < self.skip_after:
            size = self.skip_group or self.skip_after - worse + (not round.finishers)
            branches = yield from round.run(waiting[:size])
            waiting = waiting[size:]
            for place, branch in enumerate(branches):
                seen.add(branch.id)
                leader = next((s.branch.id for s in round.ranked() if s.branch.id in seen), None)
                # Until one branch finishes there is no best to be worse than.
                worse = 0 if leader in (None, branch.id) else worse + 1
                if worse == self.skip_after:
                    yield from round.skip(branches[place + 1 :])
                    break
            yield from round.release_losers()
        yield from round.skip(round.enter(waiting))
