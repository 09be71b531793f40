"""The search for an executor that cannot fork: probes, then one race. Nothing goes on from them.

The last round's `next_values` are the values to train with.
"""

import math
from dataclasses import replace

from lrsearch.controller.judging import Board, paired_noise
from lrsearch.controller.lookahead import race_length, rates_around, samples
from lrsearch.controller.probes import probes_for
from lrsearch.controller.race import Race
from lrsearch.controller.stage import Stage, Verdict
from lrsearch.controller.state import SearchState


class Trials(Race):
    """A race whose winner is trained anew. The task's own values stay unless they clearly lose."""

    phase = "probe"

    def decide(self, board: Board) -> Verdict:
        verdict = super().decide(board)
        winner = verdict.survivors[0]
        for own in board.finishers.values():
            gap = board.badness(own) - board.badness(winner)
            noise = paired_noise(winner, own) if board.objective.monitor == "valid_loss" else 0.0
            if own.branch.values == self.search.roots[0] and own is not winner and gap <= noise:
                verdict = Verdict("no trial clearly beat the script's own values", [own])
        return replace(verdict, next_values=[verdict.survivors[0].branch.values])


def next_trials(search: SearchState) -> Stage | None:
    rounds = search.history.rounds
    if not rounds and search.has_valid_loss and (probes := probes_for(search)):
        return probes
    if rounds and (search.history.trained or not rounds[-1].winner.branch.ramp):  # probes have one
        return None
    wave, draws = rates_around(search, search.parents[0], 2), samples(search)
    entrants = len(wave) + 1 + 2 * (len(search.space.movable) > 1)
    length = max(1, int(min(race_length(search, entrants), search.spare / entrants)))
    per_epoch, rungs = search.clock.steps_per_epoch, search.rungs_in(length)
    if search.info.objective.monitor != "valid_loss":  # a script validates when an epoch ends
        length = max(1, math.floor(length / per_epoch)) * per_epoch
        rungs = sorted({r // per_epoch * per_epoch for r in search.rungs_in(length)} - {0})
    allowance = search.spare - length
    return Trials(search, length, wave, allowance, rungs, walks=True, moves=True, draws=draws)
