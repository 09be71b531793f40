"""Trainers without tensors, on which the controller plays a whole search in milliseconds."""

import math
from pathlib import Path

import numpy as np

from lrsearch.config.source import StudySource
from lrsearch.controller import Controller, Parts, Space
from lrsearch.core.envelope import Clock, Envelope
from lrsearch.core.protocols import Drop, Fork
from lrsearch.core.records import EvalResult, Objective, RunInfo

CURVATURES = 1 / np.arange(1, 41.0)


class Scripted:
    """Scores a branch by `score(branch, step)`. None stands for divergence."""

    def __init__(self, score):
        self.score, self.steps, self.groups = score, 0, []
        self.live, self.reached = {}, {None: 0}

    def fork(self, branches):
        self.groups.append([branch.gamma for branch in branches])
        for branch in branches:
            self.live[branch.id] = branch
            self.reached[branch.id] = self.reached[branch.parent]

    def drop(self, ids):
        for id in ids:
            self.live.pop(id, None)

    def advance(self, request):
        return [self._reading(self.live[id], request) for id in request.branches]

    def train(self, branch, steps):
        pass

    def _reading(self, branch, request):
        self.train(branch, range(self.reached[branch.id], request.until))
        self.steps += request.until - self.reached[branch.id]
        self.reached[branch.id] = request.until
        valid = {kind: self.value(branch, request.until, kind) for kind in request.kinds}
        if None in valid.values():
            return EvalResult(branch.id, request.until, fault="diverged")
        return EvalResult(
            branch.id,
            request.until,
            valid={kind: {"loss": value, "gain": -value} for kind, value in valid.items()},
            partial=request.partial,
            closes=request.closes,
            batch_losses={k: tuple(v * (1 + i / 100) for i in range(10)) for k, v in valid.items()},
        )

    def value(self, branch, step, kind):
        return self.score(branch, step)


class Quadratic(Scripted):
    """SGD on a noisy quadratic, in expectation: a bias that decays and a variance that the rate
    feeds. Averaging the weights removes most of the variance."""

    def __init__(self, clock):
        super().__init__(None)
        self.clock, self.moments = clock, {None: (np.ones(40), np.zeros(40))}

    def fork(self, branches):
        super().fork(branches)
        self.moments |= {branch.id: self.moments[branch.parent] for branch in branches}

    def curvatures(self, branch):
        return CURVATURES

    def train(self, branch, steps):
        (bias, variance), curvatures = self.moments[branch.id], self.curvatures(branch)
        with np.errstate(all="ignore"):
            for step in steps:
                rate = branch.lr * self.clock.factor(step, branch.ramp)
                shrink = (1 - rate * curvatures) ** 2
                bias, variance = shrink * bias, shrink * variance + rate**2 * curvatures * 0.05
        self.moments[branch.id] = bias, variance

    def value(self, branch, step, kind):
        bias, variance = self.moments[branch.id]
        loss = float(CURVATURES @ (bias + variance * (0.1 if kind == "mean" else 1)))
        return loss if math.isfinite(loss) else None


def controller_for(
    lr=0.1, epochs=4, steps=20, own=None, objective=None, trials_only=False, **search
):
    data = {"epochs": epochs, "task": lambda: None, "search": search}
    study = StudySource(data, Path()).validate()
    start = {"lr": lr} | (own or {})
    controller = build(study, epochs, steps, start, objective, trials_only=trials_only)
    return controller, controller.clock


def build(study, epochs, steps, own, objective=None, added=None, timing=None, **options):
    """A controller, as the engine would make it for a task with these `own` values."""
    envelope = study.search.envelope.over(epochs * steps)
    clock = Clock(epochs, steps, Envelope(envelope.name, envelope.warmup, decay=envelope.decay))
    space = Space(study.search, added)
    roots = [space.start(own) | root for root in space.roots()]
    known = study.name, study.search.strategy, clock, objective or Objective(), roots[0]
    info = RunInfo(*known, space.bounds, timing=timing)
    return Controller(study, info, space, roots, Parts.of(study.search, Path()), **options)


def play_round(round, trainer):
    requests, answer = round.play(), None
    try:
        while True:
            match request := requests.send(answer):
                case Fork(branches):
                    answer = trainer.fork(branches)
                case Drop(ids):
                    answer = trainer.drop(ids)
                case _:
                    answer = trainer.advance(request)
    except StopIteration as end:
        return end.value


def play(controller, trainer):
    while round := controller.next_round():
        controller.history.add(play_round(round, trainer))
    return controller.history.rounds


def scripted(score, **settings):
    """The rounds of a greedy search over a scripted score, and its trainer."""
    controller, _ = controller_for(**{"strategy": "greedy"} | settings)
    return play(controller, trainer := Scripted(score)), trainer


def on_quadratic(**settings):
    """The rounds, the best loss that was validated, and the cost in runs."""
    controller, clock = controller_for(**settings)
    rounds = play(controller, trainer := Quadratic(clock))
    whole = (result for round in rounds for result in round.readings if not result.partial)
    best = min(scores["loss"] for result in whole for scores in result.valid.values())
    return rounds, best, trainer.steps / clock.total


def near(rate):
    """A score that is best at one rate, and improves as training goes on."""
    return lambda branch, step: 1 + abs(math.log(branch.lr / rate)) - step / 1e4


def states(round):
    return [outcome.state for outcome in round.outcomes]
