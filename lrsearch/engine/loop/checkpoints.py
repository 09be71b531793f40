"""Which weights a run keeps: the best, and whichever others the study asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lrsearch.core.lineage import ancestry
from lrsearch.core.protocols import Executor, Export
from lrsearch.core.records import CheckpointRef, EvalResult, Kind, Objective, Round
from lrsearch.engine.plan import RunPlan


@dataclass
class CheckpointSelector:
    """`marks` names the kept weights. Those that are not on disk yet wait in `unsaved`.

    A listed epoch is kept for every live branch, as "epoch-5@12", until its lineage is known.
    """

    plan: RunPlan
    marks: dict[str, CheckpointRef]
    unsaved: dict[CheckpointRef, Export] = field(default_factory=dict)

    def consider(self, round: Round, results: Sequence[EvalResult], executor: Executor) -> None:
        """Take the weights that these results make worth keeping."""
        before = set(self.marks.values())
        for label, objective in self.plan.objectives.items():
            self._keep_top([label], objective, self._candidates(round, results, objective, label))
        if round.phase == "train":
            self._keep_for_averaging(round, results)
            self._keep_epochs(round, results)
        self._forget_unwanted()  # first, so that old and new weights are not in memory at once
        for ref in set(self.marks.values()) - before:
            export = executor.export(ref.branch, ref.kind)
            is_best = _same_weights(ref, self.marks.get("best"))
            self.unsaved[ref] = export if is_best else export | {"optimizer": None}

    def settle(self, rounds: Sequence[Round]) -> None:
        """Once a round is decided, listed epochs of the winning lineage get their plain labels."""
        if not (waiting := [label for label in self.marks if "@" in label]):
            return
        lines = [{id for _, id in ancestry(rounds, survivor)} for survivor in rounds[-1].survivors]
        for label in waiting:
            ref = self.marks[label]
            if ref.branch in lines[0]:
                self.marks[label.partition("@")[0]] = ref
            if sum(ref.branch in line for line in lines) in (0, len(lines)):
                del self.marks[label]
        self._forget_unwanted()

    def take_unsaved(self) -> dict[CheckpointRef, Export]:
        unsaved, self.unsaved = self.unsaved, {}
        return unsaved

    def _candidates(
        self, round: Round, results: Sequence[EvalResult], objective: Objective, label: str = ""
    ) -> list[CheckpointRef]:
        """The best weights of each branch, sorted by loss, which breaks ties of the objective."""
        if label == "best" and (schedule := self.plan.schedule):  # a replay keeps its last weights
            end = schedule.segments[-1].end
            final = (r for r in results if (r.step == end or r.wants_stop) and not r.fault)
            kinds = ((r, schedule.kind if schedule.kind in r.valid else "raw") for r in final)
            return [_ref(round, r, kind, objective.value(r, kind)) for r, kind in kinds]
        found = [(r, best) for r in results if (best := objective.best_of(r))]
        is_search = self.plan.study.search.forks
        if is_search and label:
            starts = (
                (r, objective.value(r, "raw")) for r in results if not r.step and not r.partial
            )
            found += [(r, ("raw", value)) for r, value in starts if value is not None]
        found.sort(key=lambda pair: pair[0].valid[pair[1][0]].get("loss", 0.0))
        return [
            replace(_ref(round, r, *best), loss=r.valid[best[0]].get("loss") if is_search else None)
            for r, best in found
        ]

    def _keep_top(
        self, labels: Sequence[str], objective: Objective, new: Sequence[CheckpointRef]
    ) -> None:
        rivals = [self.marks[label] for label in labels if label in self.marks] + list(new)
        rivals.sort(key=lambda ref: (objective.badness(ref.value or 0.0), ref.loss or 0.0))
        self.marks |= dict(zip(labels, rivals, strict=False))

    def _keep_for_averaging(self, round: Round, results: Sequence[EvalResult]) -> None:
        if count := self.plan.study.average_best:
            objective = self.plan.info.objective
            labels = [f"top-{place + 1}" for place in range(count)]
            self._keep_top(labels, objective, self._candidates(round, results, objective))

    def _keep_epochs(self, round: Round, results: Sequence[EvalResult]) -> None:
        for result in results:
            epoch, rest = divmod(result.step, self.plan.info.clock.steps_per_epoch)
            if not rest and not result.fault and epoch in self.plan.study.keep_epochs:
                value = self.plan.info.objective.value(result, "raw")
                self.marks[f"epoch-{epoch}@{result.branch}"] = _ref(round, result, "raw", value)

    def _forget_unwanted(self) -> None:
        wanted = set(self.marks.values())
        self.unsaved = {ref: export for ref, export in self.unsaved.items() if ref in wanted}


def _ref(round: Round, result: EvalResult, kind: Kind, value: float | None) -> CheckpointRef:
    window = result.window if kind == "mean" else None
    return CheckpointRef(round.index, result.branch, result.step, kind, value, window)


def _same_weights(ref: CheckpointRef, other: CheckpointRef | None) -> bool:
    return other is not None and (ref.branch, ref.step, ref.kind) == (
        other.branch,
        other.step,
        other.kind,
    )
