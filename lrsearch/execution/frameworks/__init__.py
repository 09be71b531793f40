"""Branches that train in a framework's own loop, under the step hook.

An adapter subclasses `FrameworkObjects` and `FrameworkLoop`, and makes its task with `task_of`.
"""

from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.execution.frameworks.first_steps import LoopValueTrials, loops_first_step, try_steps
from lrsearch.execution.frameworks.loop import FrameworkLoop, LoopSettings
from lrsearch.execution.frameworks.scores import Evaluation, scores_of
