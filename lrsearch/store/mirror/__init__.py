"""A copy of the run folder elsewhere, from which another machine can resume."""

from lrsearch.store.mirror.opening import open_mirror, remote_of
from lrsearch.store.mirror.upload import Uploader
