"""The first launch of a script, which finds out its rate, its length and when it validates.

Its weights are held still, so that it gets this far even if its own rate is far too high.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.core.records import Values
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.execution.scripts.output import finite
from lrsearch.execution.scripts.traces.caches import FileUse, new_files
from lrsearch.execution.scripts.traces.journal import PathState
from lrsearch.execution.scripts.trial import Launcher, Trial

ASSUMED_STEPS = 2000
"""Trials are planned for a run of this length, if nothing tells the real one."""
_STILL = 1e-9
"""A factor of 0 would make the line search of LBFGS divide by zero."""
_FEWEST_STEPS, _MOST_STEPS = 8, 10_000
_SOURCE_SUFFIXES = (".py", ".sh", ".bat", ".ps1", ".yaml", ".yml", ".toml")


def survey(launcher: Launcher, values: Values) -> ScriptFacts:
    """Afterwards the script's downloads and caches are in place, and nothing else of it."""
    workspace = launcher.workspace
    with _launch(launcher, values) as trial:
        facts, use = _observe(launcher, trial, values)
        candidates, inputs = use.candidates(), use.inputs()
        workspace.spare = set(candidates)
    if not candidates:
        return facts
    try:
        with _launch(launcher, values) as trial:
            second, use = _observe(launcher, trial, values)
            workspace.spare = kept = use.confirmed(candidates, inputs)
    except InputError:  # it may refuse to start beside its own files
        return facts
    workspace.journal.forget()
    steps = facts.steps_taken + second.steps_taken
    if kept == set(candidates):
        facts = second
    elif kept:
        with _launch(launcher, values) as trial:
            facts, _ = _observe(launcher, trial, values)
        steps += facts.steps_taken
    return replace(facts, steps_taken=steps)


def _launch(launcher: Launcher, values: Values) -> AbstractContextManager[Trial]:
    return launcher.trial(values, factor=_STILL, reads_since=launcher.workspace.began - 0.05)


def _observe(launcher: Launcher, trial: Trial, values: Values) -> tuple[ScriptFacts, FileUse]:
    study, workspace, journal = launcher.study, launcher.workspace, launcher.workspace.journal
    needs_no_optimizer = bool(study.metric) and "lr" in study.placeholders
    if not trial.wait(study.step_timeout) and not needs_no_optimizer:
        raise trial.silence(study.step_timeout)
    still_open = workspace.open_files()
    early = {path: state for path, state in new_files(journal).items() if path not in still_open}
    if trial.is_stopped:
        facts = _Watch(study, trial).facts()
    else:
        facts = _without_an_optimizer(study, trial, needs_no_optimizer)
    use = FileUse(
        early=[path for path, state in early.items() if PathState.of(path) == state],
        written=set(journal.touched),
        read={Path(each["path"]) for each in trial.heard["read"]},
        download_sizes={each["size"] for each in trial.heard["download"]},
    )
    named = (workspace.root / word.rpartition("=")[2] for word in study.command or ())
    imported = (workspace.root / name for name in facts.sources)
    read = (path for path in use.read if path.is_relative_to(workspace.root))
    sources = {*named, *imported, *read} - use.written
    return replace(
        facts,
        given_rate=values["lr"] if "lr" in study.placeholders else None,
        sources=tuple(sorted(_named_from(workspace.root, p) for p in sources if _is_source(p))),
    ), use


def _is_source(path: Path) -> bool:
    return path.suffix in _SOURCE_SUFFIXES and PathState.of(path).kind in ("file", "link")


def _named_from(root: Path, path: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _without_an_optimizer(study: Study, trial: Trial, is_enough: bool) -> ScriptFacts:
    _refuse_a_crash(trial)
    if not is_enough:
        raise trial.error(
            "The script has ended without a step of a torch optimizer. If it had finished before, "
            "move its checkpoint away. If it has no such optimizer, write {lr} where the command "
            "takes its rate, and give --metric."
        )
    if trial.exit_code is None:
        return ScriptFacts(takes_whole_runs=True)
    if not (scores := trial.output.new_scores(has_ended=True)):
        raise trial.missing_metric()
    return ScriptFacts(takes_whole_runs=True, start_metric=finite(scores[-1]), steps_taken=1)


def _refuse_a_crash(trial: Trial) -> None:
    if trial.exit_code:
        raise trial.crash()


class _Watch:
    """Takes a script that has an optimizer step by step, until nothing more is to be learned."""

    def __init__(self, study: Study, trial: Trial) -> None:
        self._study, self._trial = study, trial
        self._steps_per_tick, self._has_fallen = 0.0, False
        self._stairs = [(1, trial.stop["own_rate"])]  # each new rate, and its first step
        self._scores = trial.output.new_scores()
        self._metric_every: int | None = None
        self._step("describe")
        self._told = trial.heard["description"][0]
        self._schedule = self._told["schedule"] or {}
        # Other searched values may change what a step is, and show their worth only at the end.
        has_loss = trial.losses[0] is not None
        has_other_values = bool(study.search.dimensions.keys() - {"lr"})
        self._takes_whole_runs = not has_loss or (has_other_values and bool(study.metric))
        if not (has_loss or study.metric):
            raise trial.error("The script steps with no call of backward(), so give --metric.")
        while trial.is_stopped and not self._takes_whole_runs and self._has_more_to_show():
            self._step()
        if study.metric and not (self._metric_every or self._takes_whole_runs):
            raise trial.missing_metric()

    def facts(self) -> ScriptFacts:
        trial, peaks = self._trial, self._trial.stop["peaks"]
        for seen, expected in zip(peaks, self._schedule.get("peaks", ()), strict=False):
            seen[: len(expected)] = map(max, seen, expected)
        if not (highest := max(map(max, peaks))):
            raise trial.error("The script's rate is 0, which no factor can change.")
        steps, steps_from = self._length()
        return ScriptFacts(
            steps=1 if self._takes_whole_runs else steps,
            steps_from=steps_from,
            takes_whole_runs=self._takes_whole_runs,
            metric_every=None if self._takes_whole_runs else self._metric_every,
            peaks=peaks,
            warms_up=self._stairs[0][1] < 0.999 * highest,
            decays=self._schedule.get("decays", len(self._stairs) > 1),
            optimizers=tuple(trial.stop["optimizers"]),
            start_losses=tuple(loss for loss in map(finite, trial.losses[:64]) if loss is not None),
            start_metric=finite(self._scores[-1]) if self._scores else None,
            seeds={n: s for each in trial.heard["description"] for n, s in each["seeds"].items()},
            sources=tuple(self._told["sources"]),
            is_on_cpu=self._told["is_on_cpu"],
            steps_taken=0 if self._takes_whole_runs else trial.step,
        )

    def _step(self, *actions: str) -> None:
        trial, done = self._trial, self._trial.step
        trial.order(done + 1, *actions)
        if not trial.wait(self._study.step_timeout):
            raise trial.silence(self._study.step_timeout)
        _refuse_a_crash(trial)
        if trial.stop["own_rate"] != self._stairs[-1][1]:
            self._stairs.append((trial.step, trial.stop["own_rate"]))
        scores = trial.output.new_scores(has_ended=not trial.is_stopped)
        self._scores += scores
        # A score after the very first step is that of `step % 100 == 0`, and tells no interval.
        if scores and (done > 1 or not trial.is_stopped):
            self._metric_every = self._metric_every or done

    def _has_more_to_show(self) -> bool:
        step, (steps, steps_from) = self._trial.step, self._length()
        is_known = steps_from != "nothing"
        if step < _FEWEST_STEPS:
            return True
        if is_known and step > steps:
            return False
        if not self._schedule and self._may_rise(steps / 2 if is_known else _MOST_STEPS):
            return True
        awaits_metric = bool(self._study.metric) and not self._metric_every
        awaits_scheduler = not is_known and bool(self._schedule.get("ticks_left"))
        return (awaits_metric or awaits_scheduler) and (is_known or step < _MOST_STEPS)

    def _may_rise(self, longest_stair: float) -> bool:
        """Whether a rate that the script sets by hand may still be on its way to the peak.

        It may if it has just risen, or if it is under the one that the optimizer was built with.
        """
        (since, rate), (began, before) = self._stairs[-1], self._stairs[-2:][0]
        self._has_fallen |= rate < before
        waited = self._trial.step - since
        is_under = rate < 0.999 * self._told["built_with"] and waited < longest_stair
        return not self._has_fallen and (is_under or waited < since - began + (since > began))

    def _length(self) -> tuple[int, Any]:
        trial, left = self._trial, self._schedule.get("ticks_left")
        if not trial.is_stopped:
            return trial.step, "its end"
        if self._study.steps:
            return self._study.steps, "the user"
        if self._told["framework"]:
            return self._told["framework"], "its trainer"
        if left and (ticks := trial.stop["ticks"] - self._schedule["ticks"]) > 0:
            self._steps_per_tick = self._steps_per_tick or (trial.step - 1) / ticks
            return math.ceil(left * self._steps_per_tick), "its scheduler"
        return max(ASSUMED_STEPS, 3 * trial.step), "nothing"
