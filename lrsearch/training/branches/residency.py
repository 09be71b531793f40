"""Where each branch is: live in a replica on the device, or parked in host memory or on disk.

A branch trains the same wherever it has waited, so nothing here changes a result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lrsearch.core.protocols import Position, Snapshot
from lrsearch.core.records import Branch, TrainRequest, Values, variant_of
from lrsearch.core.seeds import derive_seed
from lrsearch.core.stopwatch import BOOKKEEPING
from lrsearch.training.branches.replica_pool import MakeReplica, ReplicaPool
from lrsearch.training.device.memory import DiskShelf, MemoryPlan
from lrsearch.training.job import Job
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state.copying import copy_task
from lrsearch.training.state.sharing import SharedWeights, SharedWeightsChangedError

_SMALL_BYTES = 2**20
"""On the CPU, a model below this size is cheaper to keep than to make again."""


@dataclass
class _Slot:
    """`is_in_host_memory` if the holder is a snapshot that was parked there for this branch."""

    branch: Branch
    pool: ReplicaPool
    holder: Replica | Snapshot
    is_in_host_memory: bool = False


class Residency:
    """There are never more replicas than the widest wave has needed, whatever their variants."""

    def __init__(self, job: Job, make_replica: MakeReplica) -> None:
        self._job, self._make_replica = job, make_replica
        self._pools: dict[str, ReplicaPool] = {}
        self.shared = SharedWeights(job.task.model, job.frozen)
        self._slots: dict[int, _Slot] = {}
        self._shelf, self._widest = DiskShelf(), 1
        self._is_ample = job.model_bytes < _SMALL_BYTES and job.runtime.device.type == "cpu"
        self.plan = MemoryPlan(job.study.max_live or math.inf)

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self.drop([branch.id for branch in branches])
        for branch in branches:
            pool = self._pool(branch.values)
            self._slots[branch.id] = _Slot(branch, pool, snapshot or pool.initial)

    def job_of(self, branch: int) -> Job:
        return self._slots[branch].pool.job

    def values_of(self, branch: int) -> Values:
        return self._slots[branch].branch.values

    def forget_unused_variants(self) -> list[Values]:
        """Free the variants that no branch is left of. Returns the others."""
        used = [variant_of(s.branch.values, self._job.root_keys) for s in self._slots.values()]
        self._pools = {key: pool for key, pool in self._pools.items() if key in map(repr, used)}
        return used

    def is_live(self, branch: int) -> bool:
        return isinstance(self._slots[branch].holder, Replica)

    def position(self, branch: int, until: int) -> Position:
        if isinstance(holder := self._slots[branch].holder, Replica):
            step, diverged, loss = holder.state.step, holder.diverged, holder.meter.mean("loss")
        else:
            step, diverged, loss = holder["step"], holder["diverged"], None
        return Position(step, loss, diverged or step >= until)

    def snapshot(self, branch: int) -> Snapshot:
        holder = self._slots[branch].holder
        return holder.snapshot() if isinstance(holder, Replica) else holder

    def forget_other_means(self, request: TrainRequest) -> None:
        """Free the mean weights that the request's branches have of an earlier window."""
        for slot in (self._slots[id] for id in request.branches):
            if isinstance(holder := slot.holder, Replica):
                if holder.mean.window != request.window:
                    holder.mean.load(None, 0)
            elif holder["mean"][0] and holder["mean"][2] != request.window:
                slot.holder = holder | {"mean": (None, 0, None)}

    def waves(self, ids: Sequence[int]) -> Iterator[list[Replica]]:
        """Load branches into replicas, as many at a time as the plan allows."""
        size = int(min(self.plan.live, len(ids)))
        self._widest = max(self._widest, size)
        room = self.plan.live if self._is_ample else min(self.plan.live, self._widest)
        for first in range(0, len(ids), size):
            wave = ids[first : first + size]
            others = [id for id in self._slots if self.is_live(id) and id not in wave]
            with self._job.stopwatch.on(BOOKKEEPING):
                while len(others) + len(wave) > room:
                    self._park(self._slots[others.pop()])
                replicas = [self._wake(self._slots[id]) for id in wave]
            yield replicas
            replicas.clear()  # the next wave may need them gone

    def drop(self, branches: Sequence[int]) -> None:
        for slot in filter(None, (self._slots.pop(id, None) for id in branches)):
            if isinstance(slot.holder, Replica):
                slot.pool.give_back(slot.holder)

    def check_shared_weights(self) -> None:
        holders = (slot.holder for slot in self._slots.values())
        self.shared.check(holder.shared for holder in holders if isinstance(holder, Replica))

    def close(self) -> None:
        self._slots.clear()
        self._pools.clear()
        self.shared.close()
        self._shelf.close()

    def _pool(self, values: Values) -> ReplicaPool:
        if (key := repr(variant_of(values, self._job.root_keys))) not in self._pools:
            job = self._job.for_variant(values)
            job.task.model.cpu()  # it is only copied from
            if job.task is not self._job.task and job.frozen:  # so that the host too has them once
                job = replace(job, task=copy_task(job.task, self.shared.originals))
            self._make_room()
            self._pools[key] = self._new_pool(job)
        return self._pools[key]

    def _new_pool(self, job: Job) -> ReplicaPool:
        while True:
            try:
                return ReplicaPool(job, self._make_replica, self.shared)
            except SharedWeightsChangedError:  # by `on_run_start`
                if self._pools:
                    raise
            self.shared.close()  # no branch has used them yet, so none is lost

    def _make_room(self) -> None:
        """A replica is about to be made, so one that is idle in another pool can go."""
        other = next((pool for pool in self._pools.values() if pool.has_idle), None)
        if other and not self._is_ample:
            other.discard_idle()

    def _park(self, slot: _Slot) -> None:
        replica = slot.holder
        assert isinstance(replica, Replica)
        self.shared.check([replica.shared])
        in_memory = sum(each.is_in_host_memory for each in self._slots.values())
        slot.is_in_host_memory = in_memory < self.plan.on_host
        slot.holder = replica.snapshot()
        slot.pool.give_back(replica)
        if not slot.is_in_host_memory:
            slot.holder = self._shelf.put(slot.holder)

    def _wake(self, slot: _Slot) -> Replica:
        if not isinstance(slot.holder, Replica):
            if not slot.pool.has_idle:
                self._make_room()
            replica, job = slot.pool.take(), self._job
            replica.mean.is_on_host = self.plan.mean_on_host
            seed = derive_seed(job.study.seed, "fork", slot.holder["step"])
            seed_globals(seed, job.runtime.device)
            replica.load_branch(slot.branch, slot.holder)
            slot.holder, slot.is_in_host_memory = replica, False
        return slot.holder
