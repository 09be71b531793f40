"""The one loop that plays every stage: propose a wave, train it, prune it at rungs, and decide.

Whatever needs training done is a generator, which yields requests and receives their results.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lrsearch.controller import recovery
from lrsearch.controller.eval_schedule import EvalPoint
from lrsearch.controller.history import Patience
from lrsearch.controller.judging import Board, Standing, paired_gap, pooled
from lrsearch.controller.screening import Screen
from lrsearch.controller.space import Candidate, Parent, Space
from lrsearch.controller.stage import Stage
from lrsearch.core.envelope import Ramp
from lrsearch.core.errors import DivergedError, RunError
from lrsearch.core.protocols import Drop, Fork, Requests
from lrsearch.core.records import (
    Branch,
    EvalResult,
    Kind,
    Outcome,
    Phase,
    Round,
    State,
    TrainRequest,
    Values,
)

if TYPE_CHECKING:  # `show` reads the strategies, and should not wait for Optuna
    from lrsearch.controller.pruning import RoundPruner


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How round number `index` plays its `stage`.

    Attributes:
        spare: The steps that repeats may lose. None if the round is never repeated.
        before: The parent's last standing, if setbacks are repeated too.
        ramp: For candidates that have none.
        patience: The round ends early when it runs out.
        start_kinds: The kinds of the starting weights that are validated first.
        in_full_at: If given, branches are compared on part of the validation data, and at these
            steps the leader is validated on all of it.
    """

    index: int
    stage: Stage
    points: Sequence[EvalPoint]
    space: Space
    score: Kind
    pruner: "RoundPruner | None" = None
    skip_after: int = 0
    skip_group: int | None = None
    spare: float | None = None
    before: Standing | None = None
    ramp: Ramp | None = None
    patience: Patience | None = None
    start_kinds: tuple[Kind, ...] = ()
    in_full_at: frozenset[int] | None = None

    @property
    def phase(self) -> Phase:
        return self.stage.phase


class RoundState:
    """The open round. Its branches are numbered from `next_id`."""

    def __init__(self, plan: Plan, board: Board, next_id: int) -> None:
        self.plan, self._stage, self._board, self._first_id = plan, plan.stage, board, next_id
        self._points, self._patience = list(plan.points), plan.patience
        self._results: list[EvalResult] = []
        self._asked_to_stop: set[int] = set()
        self._validated_variants: list[Values] = []
        self._screen = Screen(board.objective)

    @property
    def end(self) -> int:
        return self._board.end

    def play(self) -> Requests[Round]:
        """The whole round. Returns its record."""
        stage, board, repeats, why_repeated = self._stage, self._board, 0, None
        while True:
            if wave := stage.propose(board):
                yield from self._run_in_turn(wave) if self.plan.skip_after else self._run(wave)
            elif repeat := self._repeat(repeats):
                (why_repeated, candidate), repeats = repeat, repeats + 1
                yield from self._run([candidate])
            else:
                break
        if not board.finishers:
            raise self._nothing_finished()
        verdict = stage.decide(board)
        survivors = tuple(standing.branch.id for standing in verdict.survivors)
        for id in board.finishers:
            self._mark(id, "won" if id == survivors[0] else "lost")
        yield Drop(tuple(id for id in board.finishers if id not in survivors))
        best_two = sorted(board.finishers.values(), key=board.by_score)[:2]
        margin, noise = paired_gap(*best_two) if len(best_two) == 2 else (None, None)
        decided = replace(
            self.so_far(),
            survivors=survivors,
            reason=why_repeated or verdict.reason,
            margin=margin,
            noise=noise,
            next_values=next(iter(verdict.next_values), {}),
            rival_values=tuple(verdict.next_values[1:]),
            is_open=verdict.is_open,
        )
        decided = replace(decided, readings=tuple(map(self._with_pooled_losses, self._results)))
        if stage.phase == "train" and survivors[0] in self._asked_to_stop:
            return replace(decided, stop="callback")
        return replace(decided, stop="patience") if self._is_out_of_patience(board.end) else decided

    def so_far(self) -> Round:
        """The round's record. Of the losses by batch, it holds only the starting weights'."""
        board, plan = self._board, self.plan
        readings = tuple(replace(r, batch_losses={}) if r.step else r for r in self._results)
        outcomes = tuple(board.outcomes.values())
        return Round(plan.index, plan.phase, board.start, board.end, outcomes, readings)

    def _run(self, wave: Sequence[Candidate]) -> Requests[list[Branch]]:
        """Take a wave through the round. Those that get to its end join the board's finishers."""
        board, branches = self._board, self._enter(wave)
        yield Fork(tuple(branches))
        yield from self._validate_the_start(branches)
        live, standings = [branch.id for branch in branches], list[Standing]()
        for number, point in enumerate(self._points):
            standings = yield from self._train(replace(point.request, branches=tuple(live)))
            if point.rung and standings:
                board.rungs.setdefault(point.rung, []).extend(standings)
                yield from self._prune(point.rung, standings)
            if not (live := [id for id in live if board.outcomes[id].state == "running"]):
                break
            if not board.finishers and self._ends_here(point.request, standings):
                del self._points[number + 1 :]
                board.end = point.request.until
                break
        board.finishers |= {s.branch.id: s for s in standings if s.branch.id in live}
        if self._stage.phase == "probe":  # nothing is forked from a probe
            yield Drop(tuple(live))
        return branches

    def _run_in_turn(self, wave: Sequence[Candidate]) -> Requests[None]:
        """Skip the remaining candidates once `skip_after` in a row were not the best so far.

        Without a `skip_group`, as many run together as are sure to be needed.
        """
        board, limit, waiting, worse = self._board, self.plan.skip_after, list(wave), 0
        seen = set(board.finishers)
        while waiting and worse < limit:
            size = self.plan.skip_group or limit - worse + (not board.finishers)
            if (size := int(min(size, self._stage.steps_left(board) / self._stage.length))) < 1:
                break
            branches = yield from self._run(waiting[:size])
            waiting = waiting[size:]
            ordered = [s.branch.id for s in self._stage.order(board, [*board.finishers.values()])]
            for place, branch in enumerate(branches):
                seen.add(branch.id)
                leader = next((id for id in ordered if id in seen), None)
                # Until one branch finishes there is no best to be worse than.
                worse = 0 if leader in (None, branch.id) else worse + 1
                if worse == limit:
                    yield from self._skip(branches[place + 1 :])
                    break
            if self._stage.keeps_only_the_best:
                beaten = [id for id in ordered if id in board.finishers][self._stage.beam :]
                yield Drop(tuple(beaten))  # they can no longer survive, so their memory is freed
        yield from self._skip(self._enter(waiting))

    def _prune(self, rung: int, standings: Sequence[Standing]) -> Requests[None]:
        """Drop those that the pruner gives up, and those that the allowance cannot take further."""
        board, stage, step = self._board, self._stage, standings[0].step
        if not self.plan.pruner:
            return
        ordered = stage.order(board, board.rungs[rung])
        own = [standing for standing in ordered if standing in standings]
        hopeless = self.plan.pruner.hopeless(rung, own) - {ordered[0].branch.id}
        hopeless -= {each.branch.id for each in own if stage.protects(board, each, ordered[0])}
        following = min((p.request.until for p in self._points if p.rung == rung + 1), default=0)
        following = following or board.end
        needed = max(0, stage.beam - len(board.finishers))
        left = stage.steps_left(board) - needed * (board.end - following)
        for place, standing in enumerate(own):
            if place >= needed and (standing.branch.id in hopeless or left < following - step):
                yield self._leave(standing.branch.id, "pruned")
            else:
                left -= following - step

    def _repeat(self, repeats: int) -> tuple[str, Candidate] | None:
        """A rate below the round's lowest, if the round went wrong and the budget allows."""
        board, plan = self._board, self.plan
        if plan.spare is None or board.spent > plan.spare:
            return None
        if not (found := recovery.repeat(board, plan.before, repeats)):
            return None
        (fault, divisor), lowest = found, min(board.tried, key=lambda branch: branch.lr)
        lower = plan.space.child(Parent.of_sibling(lowest), {"lr": lowest.lr / divisor})
        reason = f"{fault}, so the round was forked again at the rate {lower.values['lr']:.3g}"
        return (
            (reason, replace(lower, ramp=lowest.ramp)) if lower.values["lr"] < lowest.lr else None
        )

    def _enter(self, wave: Sequence[Candidate]) -> list[Branch]:
        """Put candidates on record, without training them."""
        shaped = (replace(c, ramp=c.ramp or self.plan.ramp) for c in wave)
        first = self._first_id + len(self._board.outcomes)
        branches = [Branch(id, **vars(each)) for id, each in enumerate(shaped, first)]
        self._board.outcomes |= {branch.id: Outcome(branch, "running", 0) for branch in branches}
        return branches

    def _skip(self, branches: Iterable[Branch]) -> Requests[None]:
        for branch in branches:
            self._board.finishers.pop(branch.id, None)
            yield self._leave(branch.id, "skipped")

    def _validate_the_start(self, branches: Sequence[Branch]) -> Requests[None]:
        """Once for each variant of the task, on the first branch that has it."""
        plan, board = self.plan, self._board
        for branch in branches if plan.start_kinds else ():
            if (variant := plan.space.variant_of(branch.values)) in self._validated_variants:
                continue
            self._validated_variants.append(variant)
            request = TrainRequest((branch.id,), 0, plan.start_kinds, closes=False)
            if plan.in_full_at is None:
                [result] = yield from self._ask(request)
            else:
                [result] = yield from self._ask(replace(request, kinds=(plan.score,), partial=True))
                yield from self._ask(replace(request, kinds=("raw",)))
            if start := Standing.of(branch, result, board.objective, plan.score):
                board.starts.append(start)

    def _ask(self, request: TrainRequest) -> Requests[Sequence[EvalResult]]:
        results = yield request
        self._results += results
        self._patience = self._patience and self._patience.after(results)
        return results

    def _train(self, request: TrainRequest) -> Requests[list[Standing]]:
        plan, outcomes = self.plan, self._board.outcomes
        if plan.in_full_at is None or request.partial or not request.kinds:
            return (yield from self._judge(request))
        if request.until not in plan.in_full_at:
            kinds = (plan.score,) if plan.score in request.kinds else request.kinds
            return (yield from self._judge(replace(request, kinds=kinds, partial=True)))
        standings = yield from self._judge(replace(request, partial=True, closes=False))
        live = {standing.branch.id for standing in standings}
        screened = [r for r in self._results[-len(request.branches) :] if r.branch in live]
        for closing in self._screen.closing_requests(request, screened):
            for result in (yield from self._ask(closing)):
                if result.fault or (closing.kinds and not self._board.objective.best_of(result)):
                    outcomes[result.branch] = replace(outcomes[result.branch], score=None)
                    yield self._leave(result.branch, result.fault or "diverged")
        return [s for s in standings if outcomes[s.branch.id].state == "running"]

    def _judge(self, request: TrainRequest) -> Requests[list[Standing]]:
        board, standings = self._board, []
        kind = self.plan.score if self.plan.score in request.kinds else "raw"
        for result in (yield from self._ask(request)):
            id, outcome = result.branch, board.outcomes[result.branch]
            standing = Standing.of(outcome.branch, result, board.objective, kind)
            board.outcomes[id] = outcome = replace(outcome, steps=result.step - board.start)
            if result.fault or (request.kinds and not standing):
                board.outcomes[id] = replace(outcome, score=None)
                yield self._leave(id, result.fault or "diverged")
            elif request.kinds and standing:
                board.outcomes[id] = replace(outcome, score=standing.score)
                standings.append(standing)
            if result.wants_stop:
                self._asked_to_stop.add(id)
        return standings

    def _ends_here(self, request: TrainRequest, standings: Sequence[Standing]) -> bool:
        if self._stage.phase == "probe" or not standings or request.partial:
            return False
        leader = self._stage.order(self._board, standings)[0]
        return leader.branch.id in self._asked_to_stop or self._is_out_of_patience(request.until)

    def _is_out_of_patience(self, step: int) -> bool:
        return bool(self._patience and self._patience.is_out(step) and step < self._board.total)

    def _with_pooled_losses(self, result: EvalResult) -> EvalResult:
        """A fork's record keeps enough losses by batch to tell the noise of any gap later."""
        board, kind = self._board, self.plan.score
        if not result.step:
            return result
        is_an_end = any(board.start + o.steps == result.step for o in board.outcomes.values())
        losses = pooled(result.batch_losses.get(kind, ())) if is_an_end else ()
        return replace(
            result, batch_losses={kind: losses} if losses and self._stage.compares else {}
        )

    def _mark(self, id: int, state: State) -> None:
        self._board.outcomes[id] = replace(self._board.outcomes[id], state=state)

    def _leave(self, id: int, state: State) -> Drop:
        self._mark(id, state)
        return Drop((id,))

    def _nothing_finished(self) -> RunError:
        where, board, spare = f"round {self.plan.index}", self._board, self.plan.spare
        if any(outcome.state == "failed" for outcome in board.outcomes.values()):
            return RunError(f"No branch of {where} finished: the workers kept failing.")
        lowest = min(branch.lr for branch in board.tried)
        advice = "Look for values that are not finite in the loss or the monitor, or set clip_norm."
        if spare is not None and board.spent > spare:
            advice = "The budget leaves no room to try again: raise it, or start at a lower rate."
        return DivergedError(
            f"Every branch of {where} diverged, down to the rate {lowest:.3g}. {advice}"
        )
