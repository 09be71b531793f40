"""Branches that train in a framework's own loop, under the step hook."""

from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.execution.frameworks.first_steps import LoopValueTrials, loops_first_step, try_steps
from lrsearch.execution.frameworks.paused_loop import Evaluation, FrameworkLoop, LoopSettings
from lrsearch.execution.frameworks.scoring import scores_of

__all__ = [
    "Evaluation",
    "FrameworkExecutor",
    "FrameworkLoop",
    "LoopSettings",
    "LoopValueTrials",
    "loops_first_step",
    "scores_of",
    "try_steps",
]
