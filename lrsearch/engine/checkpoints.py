"""Which weights a run keeps: the best, and whichever others the study asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lrsearch.core.lineage import ancestry
from lrsearch.core.protocols import Executor, Export
from lrsearch.core.records import CheckpointRef, EvalResult, Kind, Objective, Round
from lrsearch.engine.preparation import Prepared


@dataclass
class CheckpointSelector:
    """`marks` names the kept weights. Those that are not on disk yet wait in `fresh`.

    A listed epoch is kept for every live branch, as "epoch-5@12", until its lineage is known.
    """

    run: Prepared
    marks: dict[str, CheckpointRef]
    fresh: dict[CheckpointRef, Export] = field(default_factory=dict)

    def note(self, round: Round, readings: Sequence[EvalResult], executor: Executor) -> None:
        """Take the weights that these readings make worth keeping."""
        before = set(self.marks.values())
        for label, objective in self.run.objectives.items():
            self._keep_top([label], objective, self._candidates(round, readings, objective, label))
        if round.phase == "train":
            self._keep_for_averaging(round, readings)
            self._keep_epochs(round, readings)
        for mark in set(self.marks.values()) - before:
            export = executor.export(mark.branch, mark.kind)
            is_best = _same_weights(mark, self.marks.get("best"))
            self.fresh[mark] = export if is_best else {"model": export["model"]}
        self._forget_unmarked()

    def settle(self, rounds: Sequence[Round]) -> None:
        """Once a round is decided, listed epochs of the winning lineage get their plain labels."""
        if not (waiting := [label for label in self.marks if "@" in label]):
            return
        lines = [{id for _, id in ancestry(rounds, survivor)} for survivor in rounds[-1].survivors]
        for label in waiting:
            mark = self.marks[label]
            if mark.branch in lines[0]:
                self.marks[label.partition("@")[0]] = mark
            if sum(mark.branch in line for line in lines) in (0, len(lines)):
                del self.marks[label]
        self._forget_unmarked()

    def hand_over(self) -> dict[CheckpointRef, Export]:
        fresh, self.fresh = self.fresh, {}
        return fresh

    def _candidates(
        self, round: Round, readings: Sequence[EvalResult], objective: Objective, label: str = ""
    ) -> list[CheckpointRef]:
        """The best weights of each branch, by loss, so that the order of branches breaks no tie."""
        if label == "best" and (recipe := self.run.recipe):  # a replay is after its last weights
            final = [r for r in readings if r.step == recipe.segments[-1].end and not r.fault]
            return [_mark(round, r, recipe.kind, objective.value(r, recipe.kind)) for r in final]
        found = [(r, best) for r in readings if (best := objective.best_of(r))]
        found.sort(key=lambda pair: pair[0].valid[pair[1][0]].get("loss", 0.0))
        return [_mark(round, reading, *best) for reading, best in found]

    def _keep_top(
        self, labels: Sequence[str], objective: Objective, new: Sequence[CheckpointRef]
    ) -> None:
        rivals = [self.marks[label] for label in labels if label in self.marks] + list(new)
        rivals.sort(key=lambda mark: objective.badness(mark.value or 0.0))
        self.marks |= dict(zip(labels, rivals, strict=False))

    def _keep_for_averaging(self, round: Round, readings: Sequence[EvalResult]) -> None:
        if count := self.run.study.average_best:
            objective = self.run.info.objective
            labels = [f"top-{place + 1}" for place in range(count)]
            self._keep_top(labels, objective, self._candidates(round, readings, objective))

    def _keep_epochs(self, round: Round, readings: Sequence[EvalResult]) -> None:
        for reading in readings:
            epoch, rest = divmod(reading.step, self.run.info.clock.steps_per_epoch)
            if not rest and not reading.fault and epoch in self.run.study.keep_epochs:
                value = self.run.info.objective.value(reading, "raw")
                self.marks[f"epoch-{epoch}@{reading.branch}"] = _mark(round, reading, "raw", value)

    def _forget_unmarked(self) -> None:
        wanted = set(self.marks.values())
        self.fresh = {mark: export for mark, export in self.fresh.items() if mark in wanted}


def _mark(round: Round, reading: EvalResult, kind: Kind, value: float | None) -> CheckpointRef:
    window = reading.window if kind == "mean" else None
    return CheckpointRef(round.index, reading.branch, reading.step, kind, value, window)


def _same_weights(mark: CheckpointRef, other: CheckpointRef | None) -> bool:
    return other is not None and (mark.branch, mark.step, mark.kind) == (
        other.branch,
        other.step,
        other.kind,
    )
