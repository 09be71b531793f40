"""What watches a run: the live display, the log, and the trackers that a study asks for."""

from lrsearch.tracking.display import Display, make_console, messages_on
from lrsearch.tracking.from_study import build_trackers, complete_copies
from lrsearch.tracking.observers import Observers
from lrsearch.tracking.run_log import RunLog
