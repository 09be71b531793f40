"""The one loop that plays every stage: propose a wave, train it, prune it at rungs, and decide.

Whatever needs training done is a generator, which yields requests and receives their results.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lrsearch.controller import recovery
from lrsearch.controller.judging import Board, Standing, paired_gap, pooled
from lrsearch.controller.pruning import RoundPruner
from lrsearch.controller.screening import Screen
from lrsearch.controller.space import Candidate
from lrsearch.controller.stage import Stage
from lrsearch.core.protocols import Drop, Fork, Requests
from lrsearch.core.records import Branch, EvalResult, Kind, Outcome, Round, State, TrainRequest


class RoundState:
    """The open round."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._search = stage, (search := stage.search)
        history, self._score = search.history, search.settings.score
        self.phase, self._index = stage.phase, len(history.rounds) + 1
        end = history.step + stage.length
        self._board = Board(stage.objective, history.step, end, search.total, list(history.starts))
        self._requests, self._rungs = stage.requests(), [history.step + r for r in stage.rungs]
        self._ramp = search.budget.ramp(history, stage.length)
        self._patience = None if stage.is_fixed or self.phase == "probe" else search.patience
        self._pruner = None
        if search.parts.pruner and stage.rungs:
            name = f"{search.study.seed}-{self._index}"
            self._pruner = RoundPruner(search.parts.pruner, stage.objective, name)
        self._screen = Screen(stage.objective) if search.may_screen and search.looks_ahead else None
        self._results: list[EvalResult] = []
        self._asked_to_stop: set[int] = set()
        self._validated_variants: set[str] = set()

    @property
    def end(self) -> int:
        return self._board.end

    def play(self) -> Requests[Round]:
        """The whole round. Returns its record."""
        stage, search, board, repeats, why_repeated = (
            self._stage,
            self._search,
            self._board,
            0,
            None,
        )
        while True:
            if wave := stage.propose(board):
                yield from self._run_wave(wave)
            elif not stage.is_fixed and (repeat := recovery.repeat(search, board, repeats)):
                (why_repeated, candidate), repeats = repeat, repeats + 1
                yield from self._run([candidate])
            else:
                break
        if not board.finishers:
            raise recovery.nothing_finished(search, board)
        verdict = stage.decide(board)
        survivors = tuple(standing.branch.id for standing in verdict.survivors)
        for id in board.finishers:
            self._mark(id, "won" if id == survivors[0] else "lost")
        yield Drop(tuple(id for id in board.finishers if id not in survivors))
        best_two = sorted(board.finishers.values(), key=board.by_score)[:2]
        margin, noise = paired_gap(*best_two) if len(best_two) == 2 else (None, None)
        decided = replace(
            self.so_far(),
            readings=tuple(map(self._with_pooled_losses, self._results)),
            survivors=survivors,
            reason=why_repeated or verdict.reason,
            margin=margin,
            noise=noise,
            next_values=next(iter(verdict.next_values), {}),
            rival_values=tuple(verdict.next_values[1:]),
            is_open=verdict.is_open,
        )
        if self.phase == "train" and survivors[0] in self._asked_to_stop:
            return replace(decided, stop="callback")
        return replace(decided, stop="patience") if self._is_out_of_patience(board.end) else decided

    def so_far(self) -> Round:
        """The round's record. Of the losses by batch, it holds only the starting weights'."""
        board = self._board
        readings = tuple(replace(r, batch_losses={}) if r.step else r for r in self._results)
        outcomes = tuple(board.outcomes.values())
        return Round(self._index, self.phase, board.start, board.end, outcomes, readings)

    def _run_wave(self, wave: Sequence[Candidate]) -> Requests[None]:
        if self._search.settings.skip_after and not self._stage.is_fixed:
            yield from self._run_in_turn(wave)
        else:
            for group in [[each] for each in wave] if self._search.trials_only else [wave]:
                yield from self._run(group)

    def _run(self, wave: Sequence[Candidate]) -> Requests[list[Branch]]:
        """Take a wave through the round. Those that get to its end join the board's finishers."""
        board, branches = self._board, self._enter(wave)
        yield Fork(tuple(branches))
        if self._index == 1 and self._search.settings.forks:
            yield from self._validate_the_start(branches)
        live, standings = [branch.id for branch in branches], list[Standing]()
        for number, request in enumerate(self._requests):
            standings = yield from self._train(replace(request, branches=tuple(live)))
            if request.until in self._rungs and standings:
                yield from self._prune(request.until, standings)
            if not (live := [id for id in live if board.outcomes[id].state == "running"]):
                break
            if not board.finishers and self._ends_here(request, standings):
                del self._requests[number + 1 :]
                board.end = request.until
                break
        board.finishers |= {s.branch.id: s for s in standings if s.branch.id in live}
        if self.phase == "probe":  # nothing is forked from a probe
            yield Drop(tuple(live))
        return branches

    def _run_in_turn(self, wave: Sequence[Candidate]) -> Requests[None]:
        """Skip the remaining candidates once `skip_after` in a row were not the best so far.

        Without a `skip_group`, as many run together as are sure to be needed.
        """
        board, stage, settings = self._board, self._stage, self._search.settings
        is_low = self._search.parents[0].values["lr"] < settings.skip_threshold
        limit = (settings.skip_after or 0) * (2 if settings.skip_doubling and is_low else 1)
        waiting, worse, seen = list(wave), 0, set(board.finishers)
        while waiting and worse < limit:
            size = settings.skip_group or limit - worse + (not board.finishers)
            if (size := int(min(size, stage.steps_left(board) / stage.length))) < 1:
                break
            branches = yield from self._run(waiting[:size])
            waiting = waiting[size:]
            ordered = [s.branch.id for s in stage.order(board, [*board.finishers.values()])]
            for place, branch in enumerate(branches):
                seen.add(branch.id)
                leader = next((id for id in ordered if id in seen), None)
                # Until one branch finishes there is no best to be worse than.
                worse = 0 if leader in (None, branch.id) else worse + 1
                if worse == limit:
                    yield from self._skip(branches[place + 1 :])
                    break
            if stage.has_one_wave and not (settings.selector or settings.tie):
                beaten = [id for id in ordered if id in board.finishers][stage.beam :]
                yield Drop(tuple(beaten))  # they can no longer survive, so their memory is freed
        yield from self._skip(self._enter(waiting))

    def _prune(self, step: int, standings: Sequence[Standing]) -> Requests[None]:
        """Drop those that the pruner gives up, and those that the allowance cannot take further."""
        board, stage, rung = self._board, self._stage, self._rungs.index(step) + 1
        assert self._pruner
        board.rungs.setdefault(rung, []).extend(standings)
        ordered = stage.order(board, board.rungs[rung])
        own = [standing for standing in ordered if standing in standings]
        hopeless = self._pruner.hopeless(rung, own) - {ordered[0].branch.id}
        hopeless -= {each.branch.id for each in own if stage.spares(board, each, ordered[0])}
        following = min([*self._rungs[rung:], board.end])
        needed = max(0, stage.beam - len(board.finishers))
        left = stage.steps_left(board) - needed * (board.end - following)
        for place, standing in enumerate(own):
            if place >= needed and (standing.branch.id in hopeless or left < following - step):
                yield self._leave(standing.branch.id, "pruned")
            else:
                left -= following - step

    def _enter(self, wave: Sequence[Candidate]) -> list[Branch]:
        """Put candidates on record, without training them."""
        shaped = (replace(each, ramp=each.ramp or self._ramp) for each in wave)
        first = self._search.history.branches + len(self._board.outcomes)
        branches = [Branch(id, **vars(each)) for id, each in enumerate(shaped, first)]
        self._board.outcomes |= {branch.id: Outcome(branch, "running", 0) for branch in branches}
        return branches

    def _skip(self, branches: Iterable[Branch]) -> Requests[None]:
        for branch in branches:
            self._board.finishers.pop(branch.id, None)
            yield self._leave(branch.id, "skipped")

    def _validate_the_start(self, branches: Sequence[Branch]) -> Requests[None]:
        """Once for each variant of the task, on the first branch that has it."""
        kinds: tuple[Kind, ...] = ("raw",) if self._score == "raw" else ("raw", self._score)
        for branch in branches:
            if (
                variant := self._search.space.variant_key(branch.values)
            ) in self._validated_variants:
                continue
            self._validated_variants.add(variant)
            request = TrainRequest((branch.id,), 0, kinds, closes=False)
            if self._screen:
                [result] = yield from self._ask(
                    replace(request, kinds=(self._score,), partial=True)
                )
                yield from self._ask(replace(request, kinds=("raw",)))
            else:
                [result] = yield from self._ask(request)
            if start := Standing.of(branch, result, self._board.objective, self._score):
                self._board.starts.append(start)

    def _ask(self, request: TrainRequest) -> Requests[Sequence[EvalResult]]:
        results = yield request
        self._results += results
        self._patience = self._patience and self._patience.after(results)
        return results

    def _train(self, request: TrainRequest) -> Requests[list[Standing]]:
        """Under a screen, branches are compared on part of the data, and only the leader on all."""
        if not self._screen or request.partial or not request.kinds:
            return (yield from self._judge(request))
        if self.phase == "probe" or not self._is_validated_in_full(request):
            return (yield from self._judge(replace(request, partial=True)))
        standings = yield from self._judge(replace(request, partial=True, closes=False))
        live, outcomes = {standing.branch.id for standing in standings}, self._board.outcomes
        screened = [r for r in self._results[-len(request.branches) :] if r.branch in live]
        for closing in self._screen.closing_requests(request, screened):
            for result in (yield from self._ask(closing)):
                if result.fault or (closing.kinds and not self._board.objective.best_of(result)):
                    outcomes[result.branch] = replace(outcomes[result.branch], score=None)
                    yield self._leave(result.branch, result.fault or "diverged")
        return [s for s in standings if outcomes[s.branch.id].state == "running"]

    def _is_validated_in_full(self, request: TrainRequest) -> bool:
        """Where a plain loop would validate too: at the ends of epochs, and of the run."""
        every = self._search.clock.steps_per_epoch * self._search.study.validate_every
        return (
            request.until % every == 0 or request.until >= self._board.total or self._stage.is_fixed
        )

    def _judge(self, request: TrainRequest) -> Requests[list[Standing]]:
        board, standings = self._board, []
        kind = self._score if self._score in request.kinds else "raw"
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
        if self.phase == "probe" or not standings or request.partial:
            return False
        leader = self._stage.order(self._board, standings)[0]
        return leader.branch.id in self._asked_to_stop or self._is_out_of_patience(request.until)

    def _is_out_of_patience(self, step: int) -> bool:
        return bool(self._patience and self._patience.is_out(step) and step < self._board.total)

    def _with_pooled_losses(self, result: EvalResult) -> EvalResult:
        """A fork's record keeps enough losses by batch to tell the noise of any gap later."""
        if not result.step:
            return result
        board = self._board
        is_an_end = any(board.start + o.steps == result.step for o in board.outcomes.values())
        is_kept = is_an_end and self._stage.compares
        losses = pooled(result.batch_losses.get(self._score, ())) if is_kept else ()
        return replace(result, batch_losses={self._score: losses} if losses else {})

    def _mark(self, id: int, state: State) -> None:
        self._board.outcomes[id] = replace(self._board.outcomes[id], state=state)

    def _leave(self, id: int, state: State) -> Drop:
        self._mark(id, state)
        return Drop((id,))
