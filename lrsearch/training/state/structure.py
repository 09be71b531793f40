"""Noticing changes to a model that a snapshot, which holds only values, cannot carry."""

from lrsearch.core.errors import InputError
from lrsearch.task import BranchState, Task
from lrsearch.training.state.attributes import named_modules, named_parameters
from lrsearch.training.state.user_code import gradient_hooks


class Structure:
    """A replica's parameters, layers and hooks, as they were when it was made."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._parameters = named_parameters(task)
        self.accept_layers()
        self.accept_hooks()

    def accept_layers(self) -> None:
        self._layers = self._layers_now()

    def accept_hooks(self) -> None:
        self._hooks = self._hooks_now()

    def check(self, state: BranchState) -> None:
        """Refuse other parameters, layers or hooks."""
        known, now = self._parameters, named_parameters(self._task)
        changed = {n for n in known.keys() | now.keys() if known.get(n) is not now.get(n)}
        changed |= {name for name, _ in self._layers_now() ^ self._layers}
        for part in ("model", "optimizer", "loss"):
            if getattr(state, part) is not getattr(self._task, part):
                changed.add(f"state.{part}")
        if changed:
            names = ", ".join(sorted(changed)[:4])
            raise InputError(
                f"The model's structure changed during training ({names}), which forks and "
                "checkpoints cannot follow. Make that change before the search, and let callbacks "
                "change only values. For pruning, call prune.identity first."
            )
        if self._hooks_now() != self._hooks:
            raise InputError(
                "A callback has added or removed a hook on the model, which forks and checkpoints "
                "cannot follow. Register it in on_run_start, and let the callback switch it on "
                "and off with an attribute."
            )

    def _layers_now(self) -> set[tuple[str, type]]:
        return {(name, type(module)) for name, module in named_modules(self._task).items()}

    def _hooks_now(self) -> int:
        if not self._task.callbacks:
            return 0
        model = self._task.model
        fields = (pair for module in model.modules() for pair in vars(module).items())
        tables = [v for name, v in fields if name.endswith("_hooks") and isinstance(v, dict)]
        lists = [hooks for parameter in model.parameters() for hooks in gradient_hooks(parameter)]
        return sum(map(len, tables)) + sum(map(len, lists))
