"""Taking a mirror for a run: lock it, restore the folder from it, and hand out its uploader."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lrsearch.config.secrets import expand
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.store import layout
from lrsearch.store.mirror.lease import Lease
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.mirror.restore import restore
from lrsearch.store.mirror.upload import Uploader

log = logging.getLogger(__name__)


def remote_of(template: str, base: Path, fold: int | None = None) -> Remote:
    """Check the study's `mirror`, without connecting. Each fold has a folder of its own there."""
    try:
        return Remote.at(expand(template), base, "" if fold is None else layout.fold_name(fold))
    except InputError as error:
        raise StudyError.at(("mirror",), str(error)) from None


@contextmanager
def open_mirror(
    study: Study, base: Path, fold: int | None, folder: Path, resume: bool
) -> Iterator[Uploader | None]:
    """Hold the mirror's lock, with `folder` brought up to date. None if the run has no mirror."""
    if not study.mirror:
        yield None
        return
    with ExitStack() as stack:
        # The lock has a connection of its own, so that it is renewed during a long transfer.
        remote, own = (
            stack.enter_context(closing(remote_of(study.mirror, base, fold))) for _ in range(2)
        )
        try:
            lease = stack.enter_context(Lease(own).held(study.mirror))
            restore(remote, study, folder, resume)
            uploader = stack.enter_context(closing(Uploader(remote, lease, folder)))
        except OccupiedError:
            if study.search.schedule is None:
                raise
            # A replay inherits the study of its run, and that run's mirror with it.
            log.warning("The mirror belongs to another run, so this one is not mirrored.")
            stack.close()
            uploader = None
        yield uploader
