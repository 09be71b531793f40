"""TensorBoard: one of its runs for each branch, and one for the winners."""

import textwrap
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from lrsearch.config import yaml
from lrsearch.core.protocols import RunStart
from lrsearch.core.records import Round
from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.tracking.curves import WINNER, Cursor, Point, curve_of, final_scores
from lrsearch.tracking.pictures import pictures_in

_OURS = ".lrsearch"


class TensorBoard:
    """Each process writes the curves anew from the records, so a resume leaves no step twice."""

    def __init__(self) -> None:
        self._cursor = Cursor()
        self._writers: dict[str, SummaryWriter] = {}
        self._has_begun = False

    def __call__(self, story: RunState, alive: Alive) -> None:
        self._root = files.inside(story.opening.folder, layout.TENSORBOARD)
        if not self._has_begun:
            _remove_own_events(self._root)
            self._introduce(story.opening)
            self._has_begun = True
        for news in self._cursor.advance(story):
            if isinstance(news, Point):
                for tag, value in news.scalars.items():
                    self._writer(news.curve).add_scalar(tag, value, news.step)
            else:
                self._close_branches(news, story.opening.info.objective.monitor)
            alive()
        for writer in self._writers.values():
            writer.flush()
        if story.summary is not None:
            end = story.rounds[-1].end if story.rounds else 0
            for name, value in final_scores(story.summary).items():
                self._writer(WINNER).add_scalar(f"summary/{name}", value, end)
            while self._writers:
                self._writers.popitem()[1].close()

    def _introduce(self, opening: RunStart) -> None:
        writer, about = self._writer(WINNER), opening.info.about
        for tag, data in (("study", opening.study), ("class_counts", about.get("class_counts"))):
            if data:  # indented, Markdown shows users' names as they are
                writer.add_text(tag, textwrap.indent(yaml.dump(dict(data)), "    "), 0)
        if (images := pictures_in(opening.sample, about.get("normalize"))) is not None:
            writer.add_images("samples", images, 0)

    def _close_branches(self, round: Round, monitor: str) -> None:
        for outcome in round.outcomes:
            branch, curve = outcome.branch, curve_of(outcome.branch.id)
            values = {
                k: v if isinstance(v, int | float) else str(v) for k, v in branch.values.items()
            }
            facts = {"round": round.index, "gamma": branch.gamma, "state": outcome.state}
            writer = self._writer(curve)
            # `add_hparams` would open yet another run, apart from the branch's curves.
            for summary in hparams(facts | values, {monitor: None, "train_loss": None}):
                writer._get_file_writer().add_summary(summary)
            self._writers.pop(curve).close()

    def _writer(self, curve: str) -> SummaryWriter:
        if curve not in self._writers:
            folder = files.inside(self._root, curve)
            self._writers[curve] = SummaryWriter(str(folder), filename_suffix=_OURS)
        return self._writers[curve]


def _remove_own_events(root: Path) -> None:
    for path in root.glob(f"*/events.out.tfevents.*{_OURS}"):
        files.inside(root, path.parent.name, path.name).unlink()
