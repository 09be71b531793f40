"""TensorBoard event files: a TensorBoard run for each branch, and one for the winners."""

import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from lrsearch.config import yaml
from lrsearch.core.protocols import RunStart
from lrsearch.core.records import Round
from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.tracking.curve_points import (
    WINNER,
    CurveCursor,
    ScalarsAtStep,
    curve_of,
    final_scores,
)
from lrsearch.training.nested import tensors_in

_SUFFIX = ".lrsearch"
_MAX_IMAGES = 16


class TensorBoard:
    """Each process writes the curves anew from the records, so a resume leaves no step twice."""

    def __init__(self) -> None:
        self._cursor = CurveCursor()
        self._writers: dict[str, SummaryWriter] = {}
        self._has_begun = False

    def __call__(self, state: RunState, alive: Alive) -> None:
        self._root = files.inside(state.opening.folder, layout.TENSORBOARD)
        if not self._has_begun:
            for path in self._root.glob(f"*/events.out.tfevents.*{_SUFFIX}"):
                files.inside(self._root, path.parent.name, path.name).unlink()
            self._write_overview(state.opening)
            self._has_begun = True
        for item in self._cursor.advance(state):
            if isinstance(item, ScalarsAtStep):
                for tag, value in item.scalars.items():
                    self._writer(item.curve).add_scalar(tag, value, item.step)
            else:
                self._close_branches(item, state.opening.info.objective.monitor)
            alive()
        for writer in self._writers.values():
            writer.flush()
        if state.summary is not None:
            end = state.rounds[-1].end if state.rounds else 0
            for name, value in final_scores(state.summary).items():
                self._writer(WINNER).add_scalar(f"summary/{name}", value, end)
            while self._writers:
                self._writers.popitem()[1].close()

    def _write_overview(self, opening: RunStart) -> None:
        writer, about = self._writer(WINNER), opening.info.about
        for tag, data in (("study", opening.study), ("class_counts", about.get("class_counts"))):
            if data:  # as a code block, so that users' names are not read as Markdown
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
            writer: Any = self._writer(curve)
            # `add_hparams` would open yet another run, apart from the branch's curves.
            for summary in hparams(facts | values, {monitor: None, "train_loss": None}):
                writer.file_writer.add_summary(summary)
            self._writers.pop(curve).close()

    def _writer(self, curve: str) -> SummaryWriter:
        if curve not in self._writers:
            folder = files.inside(self._root, curve)
            self._writers[curve] = SummaryWriter(str(folder), filename_suffix=_SUFFIX)
        return self._writers[curve]


def pictures_in(batch: Any, normalize: Mapping[str, Any] | None) -> torch.Tensor | None:
    """The batch's first images as N x C x H x W between 0 and 1, if it has any."""
    candidates = (
        t for t in tensors_in(batch) if t.ndim == 4 and t.shape[1] in (1, 3) and t.numel()
    )
    if (found := next(candidates, None)) is None:
        return None
    images = found[:_MAX_IMAGES].detach().float().nan_to_num()
    if found.dtype == torch.uint8:
        return images / 255
    if normalize:
        mean, std = (torch.tensor(normalize[key]).view(-1, 1, 1) for key in ("mean", "std"))
        return (images * std + mean).clamp(0, 1)
    low, high = images.min().clamp(max=0), images.max().clamp(min=1)
    return (images - low) / (high - low)
