"""The command that tunes a script."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsearch.cli.options import Assignments, Quiet, output_option

if TYPE_CHECKING:
    from lrsearch.api.result import Result
    from lrsearch.config.source import StudySource

_INTERRUPTED = 130
_METRIC_HELP = r"Judge by a score in the script's output, as in 'val loss (\S+)'."
_ALLOW_HELP = "A path that trials may change for good, or a host that they may send to."


class Better(enum.StrEnum):
    min = "min"
    max = "max"


def tune(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="How you train.")],
    steps: Annotated[int | None, typer.Option(help="The optimizer's steps in a whole run.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="REGEX", help=_METRIC_HELP)] = None,
    direction: Annotated[Better | None, typer.Option(help="Which metric is better.")] = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Stop after the trials.")] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="The longest wait for a step [10min].")
    ] = None,
    allow: Annotated[list[str] | None, typer.Option(metavar="PATH|HOST", help=_ALLOW_HELP)] = None,
    output: Annotated[Path | None, output_option("DIR", "By default runs/tune-<script>.")] = None,
    assignments: Assignments = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start over in a new folder.")] = False,
    quiet: Quiet = False,
) -> None:
    """Tune any PyTorch script, unchanged.

    For example: lrsearch tune -- python train.py

    Short trials find its learning rate. It then runs once at that rate, and gives the exit code.
    """
    from lrsearch.api.tuning import source_from_command

    keys = {"steps": steps, "metric": metric, "step_timeout": timeout, "allow": allow}
    keys |= {"direction": direction and direction.value}
    given = {key: value for key, value in keys.items() if value is not None}
    source = source_from_command(words).with_keywords(given)
    tune_and_print(source.with_assignments(assignments or ()), output, not no_train, fresh, quiet)


def tune_and_print(
    source: "StudySource", output: Path | None, train: bool, fresh: bool, quiet: bool
) -> None:
    from lrsearch.api.tuning import tune_source
    from lrsearch.engine.stopping import Interrupted

    try:
        result = tune_source(source, output, train=train, resume=not fresh, quiet=quiet)
    except Interrupted as interrupt:
        result = interrupt.result
    if result is None:
        raise typer.Exit(_INTERRUPTED)
    print(f"\n{tuned_text(result)}")
    last, status = result.summary["script"]["last_run"], result.summary["status"]
    if train and last and last["exit_code"]:
        raise typer.Exit(last["exit_code"])
    if (train and status != "finished") or not result.best_params:
        raise typer.Exit(_INTERRUPTED)


def tuned_text(result: "Result") -> str:
    """The rate to write into the script, what speaks for it, and what it has cost."""
    from lrsearch.analysis import tuned
    from lrsearch.api.result import stored_runs
    from lrsearch.cli.printing import block, command
    from lrsearch.core.words import counted, duration, printable

    summary, [run] = result.summary, stored_runs(result)
    script = summary["script"]
    lines = [f"{summary['name']}: {summary['status']}, {summary['reason']}."]
    if result.best_params:
        lines.append(f"The trials chose {tuned.chosen_rate(run)}.")
        lines += [tuned.evidence(run), tuned.advice(run)]
    cost = f"{counted(script['trials'], 'trial')} took {duration(summary['seconds'])}"
    if run.info.script and not run.info.script.takes_whole_runs:
        cost += f" and {counted(script['trial_steps'], 'step')}"
    has_run = script["last_run"] and script["last_run"]["exit_code"] == 0
    in_all = f"; with the last run, that is {summary['cost_runs']:.2f} runs" if has_run else ""
    lines.append(f"{cost}{in_all}.")
    steps = {"see the trials": command("report", result.folder)}
    if summary["status"] != "finished":
        steps["go on"] = "run the same command again"
    elif not has_run:
        steps["train"] = "run the same command without --no-train"
    return "\n".join(map(printable, lines)) + f"\n\n{block('Next:', steps)}"
