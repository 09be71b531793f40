"""Run folders without training: the real controller, on a loss whose course is a formula."""

import math
import random
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import lrsearch
from lrsearch.config.resolved import resolved
from lrsearch.config.study import Study, with_keywords
from lrsearch.core.records import CheckpointRef, Choice, EvalResult, Objective
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.store import files, layout
from tests.controller.quadratic import build, play

STEPS_PER_EPOCH = 20


@dataclass(frozen=True)
class Landscape:
    """The loss is a floor, plus a bias that the rate wears down, plus a jitter that it stirs up.

    `noise` is that of one validation batch. `overfit` is what each epoch adds to validation.
    """

    speed: float = 1.0
    jitter: float = 0.5
    noise: float = 0.002
    overfit: float = 0.0
    diverges_above: float = 2.0


class FormulaTrainer:
    def __init__(self, landscape, clock, seed):
        self.landscape, self.clock, self.random = landscape, clock, random.Random(seed)
        self.branches, self.states = {}, {None: (0, 2.0, 0.0)}

    def fork(self, branches):
        self.branches |= {branch.id: branch for branch in branches}
        self.states |= {branch.id: self.states[branch.parent] for branch in branches}

    def drop(self, branches):
        pass

    def advance(self, request):
        return [self._advance(self.branches[id], request) for id in request.branches]

    def _advance(self, branch, request):
        land, (start, bias, jitter) = self.landscape, self.states[branch.id]
        if branch.lr > land.diverges_above and request.until:
            return EvalResult(branch.id, start + 1, fault="diverged")
        for step in range(start, request.until):
            rate = branch.lr * self.clock.factor(step, branch.ramp)
            bias /= 1 + land.speed * rate * bias
            jitter += 0.2 * (land.jitter * rate - jitter)
        self.states[branch.id] = request.until, bias, jitter
        loss = 0.3 + bias + jitter
        expected = loss + land.overfit * request.until / STEPS_PER_EPOCH
        drawn = [self.random.gauss(expected, land.noise) for _ in range(8)]
        averaged_out = {kind: 0.7 * jitter * (kind == "mean") for kind in request.kinds}
        batches = {kind: tuple(x - less for x in drawn) for kind, less in averaged_out.items()}
        valid = {kind: statistics.fmean(losses) for kind, losses in batches.items()}
        return EvalResult(
            branch.id,
            request.until,
            train={"loss": loss},
            valid={kind: {"loss": x, "accuracy": math.exp(-x)} for kind, x in valid.items()},
            partial=request.partial,
            closes=request.closes,
            batch_losses=batches,
        )


def simulate(folder="run", *, lr=0.1, epochs=16, monitor="valid_loss", start=None, **settings):
    """A finished run, loaded. `settings` are a study's keys, and the fields of `Landscape`."""
    shape = {key: settings.pop(key) for key in vars(Landscape()) if key in settings}
    keys = {"name": "simulated", "epochs": epochs, "data": "digits", "model": "mlp"}
    study = Study.model_validate(with_keywords(keys, settings))
    objective = Objective(monitor, "max" if monitor.endswith("accuracy") else "min")
    controller = build(study, epochs, STEPS_PER_EPOCH, {"lr": lr} | (start or {}), objective)
    play(controller, FormulaTrainer(Landscape(**shape), controller.clock, study.seed))
    choices = {"device": Choice("cpu", "simulated"), "precision": Choice("fp32", "simulated")}
    info = replace(controller.info, choices=choices, created="2026-01-01T00:00:00+00:00")
    manifest = layout.Manifest(layout.FORMAT, info, resolved(study))
    return write(Path(folder), manifest, controller.history.rounds)


def write(folder, manifest, rounds, status="finished"):
    """Lay rounds down as the store does. One without survivors is the open round."""
    folder.mkdir(parents=True, exist_ok=True)
    objective, marks, lines = manifest.info.objective, [], []
    for round in rounds:
        found = ((r, best) for r in round.readings if (best := objective.best_of(r)))
        marks += [CheckpointRef(round.index, r.branch, r.step, *best) for r, best in found]
        marks = sorted(marks, key=lambda mark: objective.badness(mark.value))[:1]
        kept = {"best": marks[0]} if marks else {}
        if round.survivors:
            lines.append(files.sealed_line(layout.Commit(round, kept, {})))
        else:
            _write(folder / layout.OPEN_ROUND, layout.OpenRound(round, (), {}, kept))
    (folder / layout.ROUNDS).write_bytes(b"".join(lines))
    _write(folder / layout.MANIFEST, manifest)
    _write(folder / layout.STATUS, layout.Progress(status, rounds=len(lines)))
    return lrsearch.load(folder)


def tuned(folder="tuned", **settings):
    """The trials of a script: the same search, for an executor that cannot fork."""
    study = Study.model_validate(with_keywords({"command": ["python", "train.py"]}, settings))
    controller = build(study, 1, 2000, {"lr": 0.01}, trials_only=True)
    play(controller, FormulaTrainer(Landscape(), controller.clock, study.seed))
    script = ScriptFacts(steps=2000, steps_from="the user", peaks=[[0.01]])
    info = replace(controller.info, script=script, created="2026-01-01T00:00:00+00:00")
    manifest = layout.Manifest(layout.FORMAT, info, resolved(study))
    return write(Path(folder), manifest, controller.history.rounds)


def cut_short(result, decided, folder="cut"):
    """The same run, interrupted in the round after the first `decided`."""
    *done, last = result._stored.rounds[: decided + 1]
    outcomes = tuple(replace(o, state="running", steps=1, score=None) for o in last.outcomes)
    last = replace(last, outcomes=outcomes, readings=(), survivors=(), reason="", margin=None)
    return write(Path(folder), result._stored.manifest, [*done, last], "interrupted")


def folded(folder="folds", count=3, **settings):
    for fold in range(count):
        simulate(Path(folder, layout.fold_name(fold)), seed=fold, **settings)
    _write(Path(folder, layout.FOLDS), {"format": layout.FORMAT, "folds": count})
    return lrsearch.load(folder)


HOSTILE = '=1+1</script><img src="x" onerror="window.hacked=1"><a href="x">[red]\x1b[2J$x$%{y}'


def hostile(folder="hostile"):
    """A run whose name, reason, metric, dimension and choices all try to be more than text."""
    space = {HOSTILE: {"choices": [HOSTILE, "@plain"]}}
    run = simulate(folder, epochs=4, strategy="greedy", name=HOSTILE, space=space)._stored
    rounds = [
        replace(
            round,
            reason=HOSTILE,
            readings=tuple(
                replace(r, valid={kind: s | {HOSTILE: 1.0} for kind, s in r.valid.items()})
                for r in round.readings
            ),
        )
        for round in run.rounds
    ]
    return write(Path(folder), run.manifest, rounds)


def _write(path, record):
    path.write_text(files.to_json(record), encoding="utf-8")
