"""The keys that describe a built-in task, in place of `task:`."""

from lrsearch.config.base import Count, Settings, Spec
from lrsearch.core.errors import Fault


class BuiltinSettings(Settings):
    data: Spec | None = None
    model: Spec | None = None
    optimizer: Spec | None = None
    loss: Spec | None = None
    folds: Count | None = None

    def builtin_faults(self, has_task: bool) -> list[Fault]:
        if has_task:
            keys = [key for key in ("data", "model", "optimizer", "loss") if getattr(self, key)]
            return [Fault((key,), "cannot be given beside task, which replaces it") for key in keys]
        keys = [key for key in ("data", "model") if not getattr(self, key)]
        return [Fault((key,), "is required, unless the study names a task") for key in keys]
