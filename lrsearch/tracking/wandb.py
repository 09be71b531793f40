"""Weights & Biases: a search is one W&B run, however often it resumes."""

import os
from typing import Any

from lrsearch.config.tracking import WandbSettings
from lrsearch.core.trackers import Alive, RunState
from lrsearch.tracking.curve_points import CurveCursor, ScalarsAtStep, final_scores


class WeightsAndBiases:
    """Rows are numbered in a fixed order, so a resume skips those that W&B has."""

    def __init__(self, settings: WandbSettings) -> None:
        self._settings = settings
        self._run: Any = None
        self._cursor = CurveCursor()
        self._row = self._rows_there = 0

    def __call__(self, state: RunState, alive: Alive) -> None:
        run = self._run = self._run or self._open(state)
        for point in self._cursor.advance(state):
            if isinstance(point, ScalarsAtStep):
                if self._row >= self._rows_there:
                    row = {f"{point.curve}/{name}": value for name, value in point.scalars.items()}
                    run.log(row | {"step": point.step}, step=self._row, commit=True)
                self._row += 1
            alive()
        if (summary := state.summary) is not None:
            import wandb

            run.summary.update(final_scores(summary) | {"status": summary["status"]})
            run.finish(exit_code=int(summary["status"] == "failed"))
            wandb.teardown()

    def _open(self, state: RunState) -> Any:
        opening, settings = state.opening, self._settings
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # this process is the tracker's own
        import wandb

        counts = opening.info.about.get("class_counts")
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            tags=settings.tags or None,
            mode="offline" if settings.offline else None,
            id=opening.info.uid,
            resume="allow",
            name=state.title,
            group=None if opening.info.fold is None else opening.info.name,
            dir=opening.folder,
            config={**opening.study, **({"class_counts": counts} if counts else {})},
            # What W&B gathers unasked would describe this helper process and not the training,
            # and its system monitor can ask a cloud's metadata address.
            settings=wandb.Settings(
                console="off",
                symlink=False,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        run.define_metric("*", step_metric="step")
        self._rows_there = run.step
        return run
