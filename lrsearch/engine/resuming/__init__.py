"""A plan meets its folder: the run starts there, goes on, or is found to be finished."""

from lrsearch.engine.resuming.extension import extension_of, start_extension
from lrsearch.engine.resuming.same_run import begin, has_finished, reassuring

__all__ = ["begin", "extension_of", "has_finished", "reassuring", "start_extension"]
