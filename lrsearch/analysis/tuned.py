"""What `tune` has found for a script, for the summary, the closing lines and the report."""

import shlex
from dataclasses import asdict
from typing import Any

from lrsearch.core.records import Outcome, Round, Values
from lrsearch.core.script_facts import LastRun, ScriptFacts, filled
from lrsearch.core.words import counted, joined, listed, printable
from lrsearch.store.last_run import read_last_run
from lrsearch.store.lock import is_locked
from lrsearch.store.reader import StoredRun

_MOST_RATES = 3
_SIGNALLED = (130, 143)
"""The exit codes after Ctrl-C and SIGTERM."""


def deciding_round(run: StoredRun) -> Round | None:
    """The race, once it is over."""
    last = run.commits[-1].round if run.commits else None
    return last if last and not last.is_open else None


def tuned_params(run: StoredRun) -> Values:
    """The peak rate as "lr", its factor over the script's own, and the other searched values."""
    script, race = _script(run), deciding_round(run)
    if not race:
        return {}
    rate = race.next_values["lr"]
    factor = {} if script.given_rate else {"lr_factor": float(f"{rate / script.own_rate:.3g}")}
    return {"lr": rate, **factor, **race.next_values}


def tuned_summary(run: StoredRun) -> dict[str, Any]:
    """The entries of a summary that differ for a script. The last run counts in status and cost."""
    script, race, last = _script(run), deciding_round(run), read_last_run(run.folder)
    trial_steps = script.steps_taken + sum(round.steps for round in run.rounds)
    has_run = bool(last and last.exit_code == 0)
    steps = None if script.steps_from == "nothing" else script.steps
    if last and last.steps and has_run and not script.takes_whole_runs:
        steps = last.steps
    cost = trial_steps / (steps or script.steps) + has_run
    summary: dict[str, Any] = {
        "best_params": tuned_params(run),
        "best_params_path": {},
        "never_varied": {},
        "best_value": race and race.winner.score,
        "best_branch": race and race.winner.branch.id,
        "best_step": race and race.winner.steps,
        "cost_runs": cost,
        "cost_epochs": cost * run.info.clock.epochs,
        "cost_runs_by_time": None,
        "time_split": None,
        "diagnoses": [],
        "script": {
            "command": run.study["command"],
            "own_lr": None if script.given_rate else script.own_rate,
            "steps": None if script.takes_whole_runs else steps,
            "trial_steps": trial_steps,
            "trials": sum(len(round.outcomes) for round in run.rounds),
            "last_run": last and asdict(last),
        },
    }
    return summary | _status(run, last) if run.progress.status == "finished" else summary


def _status(run: StoredRun, last: LastRun | None) -> dict[str, str]:
    """Once the trials are over."""
    if not last:
        return {"reason": "the trials are done, and the script is still to be run"}
    if last.exit_code is None:
        status = "running" if is_locked(run.folder) else "interrupted"
        return {"status": status, "reason": "the script's last run has not ended"}
    if last.exit_code:
        status = "interrupted" if last.exit_code in _SIGNALLED else "failed"
        return {"status": status, "reason": f"the script has exited with code {last.exit_code}"}
    return {"reason": "the script has run"}


def tuned_verdict(run: StoredRun) -> dict[str, str]:
    """A sentence or two under each heading."""
    script, race = _script(run), deciding_round(run)
    if not race:
        return {"So far": "The trials are not over yet."}
    trials = sum(len(round.outcomes) for round in run.rounds)
    length = "a whole run" if script.takes_whole_runs else f"up to {counted(race.end, 'step')}"
    return {
        "What was tried": f"{counted(trials, 'trial')} of {length} each.",
        "What won": f"{chosen_rate(run)}. {evidence(run)}",
        "How to keep it": advice(run),
    }


def chosen_rate(run: StoredRun) -> str:
    script, values = _script(run), tuned_params(run)
    if (factor := values.pop("lr_factor", None)) is None:
        return listed(values)
    if factor == 1:
        return f"{listed(values)} (the script's own rate)"
    return f"{listed(values)} ({factor:g} times the script's own {script.own_rate:.3g})"


def evidence(run: StoredRun) -> str:
    """The winner's score, beside that of the script as it was written, or else of the runner-up."""
    race = deciding_round(run)
    assert race
    text = f"its {'metric' if run.study['metric'] else 'training loss'} was {race.winner.score:.4g}"
    when = "At the end" if _script(run).takes_whole_runs else f"After {race.winner.steps:,} steps"
    if race.next_values != race.winner.branch.values:
        return f"{when} {listed(race.winner.branch.values)} did best, but {printable(race.reason)}."
    rivals = [o for o in race.outcomes if o.state == "lost" and o.score is not None]
    own = [o for o in rivals if o.branch.values == run.info.start]
    if rival := min(own or rivals, key=lambda outcome: _badness(run, outcome), default=None):
        text += f", against {rival.score:.4g} at {listed(rival.branch.values)}"
    return f"{when} {text}."


def advice(run: StoredRun) -> str:
    """How to get the same run without lrsearch."""
    script, values = _script(run), tuned_params(run)
    factor, steps = values.get("lr_factor", 1), []
    own = list(dict.fromkeys(rate for rates in script.peaks for rate in rates if rate))
    if factor != 1 and len(own) > _MOST_RATES:
        steps.append(f"multiply each of the script's rates by {factor:g}")
    elif factor != 1:
        new = (
            f"{rate * values['lr'] / script.own_rate:.3g} in place of {rate:.3g}" for rate in own
        )
        floor = f" (and scale any floor by {factor:g})" if script.warms_up else ""
        steps.append(f"write {joined(new)} in the script{floor}")
    if (words := filled(run.study["command"], values)) != list(run.study["command"]):
        steps.append(f"run: {printable(shlex.join(words))}")
        return f"To keep it, {', and '.join(steps)}"
    return f"To keep it, {steps[0]}." if steps else "The script needs no change."


def _badness(run: StoredRun, outcome: Outcome) -> float:
    return run.info.objective.badness(outcome.score or 0.0)


def _script(run: StoredRun) -> ScriptFacts:
    assert run.info.script
    return run.info.script
