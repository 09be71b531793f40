"""A simple search in plain PyTorch: the peer that lrsearch's own has to be worth more than."""

import math
from collections.abc import Callable

from benchmarks.quality import peers, plain
from benchmarks.quality.outcomes import Outcome, Stopwatch

_MOST_RATES = 12


def _walk(loss_at: Callable[[float], float], first: float, ratio: float) -> tuple[float, int]:
    """The best rate, once it has a worse one on each side, and how many were tried."""
    losses: dict[int, float] = {}
    best = 0
    while len(losses) < _MOST_RATES:
        if not (untried := [power for power in (best, best + 1, best - 1) if power not in losses]):
            break
        losses[untried[0]] = loss_at(first * ratio ** untried[0])
        # A tie goes to the higher rate, unless all have diverged.
        is_finite = min(losses.values()) < math.inf
        best = min(losses, key=lambda power: (losses[power], -power if is_finite else power))
    return first * ratio**best, len(losses)


def simple_search(runs: peers.Runs, start: float) -> Outcome:
    """Probes 4x apart, then a race of rates 2x apart from half of the best; its winner goes on."""
    problem, entrants = runs.problem, {}
    race = round(problem.steps * min(max(5 / math.sqrt(problem.steps), 0.1), 0.35))
    probe = max(2, race // 5)

    def begin(rate: float, envelope: Callable[[int, int], float]) -> plain.Training:
        model = problem.new_model(runs.seed)
        optimizer = problem.new_optimizer(model, rate)
        entrants[rate] = model, plain.Training(problem, model, optimizer, problem.epochs, envelope)
        return entrants[rate][1]

    def warm_up(step: int, total: int) -> float:
        return min(1, 2 * (step + 1) / probe)

    peers.warm_up(runs.task, "own")
    watch = Stopwatch()
    rate, probes = _walk(lambda rate: begin(rate, warm_up).trial(probe), problem.centre * start, 4)
    rate, racers = _walk(lambda rate: begin(rate, plain.linear_decay).trial(race), rate / 2, 2)
    model, training = entrants[rate]
    score, times = training.finish(), watch.read()
    test_loss = problem.test_loss(model) if math.isfinite(score) else math.inf
    cost = 1 + (probes * probe + (racers - 1) * race) / problem.steps
    return Outcome(score, test_loss, cost, *times, {"lr": rate})
