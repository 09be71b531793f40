"""What a Python process of the command does first. It imports no library that the script won't."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import isolation, same_seeds
from .link import SETTINGS, ask
from .patching import after_import, wrap


def start(startup_folder: str) -> None:
    def start_child(popen: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A child gets the hook too, also if the script gives it an environment of its own."""
        env = dict(os.environ if kwargs.get("env") is None else kwargs["env"])
        if startup_folder not in (paths := env.get("PYTHONPATH", "").split(os.pathsep)):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [startup_folder, *paths]))
            kwargs["env"] = {**env, **variables}
        popen(*args, **kwargs)

    variables = {"LRSEARCH_HOOK": json.dumps(SETTINGS), "LRSEARCH_COMMAND": SETTINGS["token"]}
    wrap("subprocess:Popen.__init__", start_child)
    after_import("torch", _hook_torch)
    if SETTINGS["is_trial"]:
        isolation.install()
        same_seeds.install()


def _hook_torch(torch: ModuleType) -> None:
    if int(torch.__version__.split(".")[0]) < 2:
        ask("refusal", reason=f"The script has torch {torch.__version__}; tune needs 2.0 or later.")
    from . import scaling, trial_hook

    (trial_hook.TrialHook if SETTINGS["is_trial"] else scaling.ScalingHook)().install()
