"""Commands that look at a run. None of them imports torch."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from lrsearch.cli.options import AsJson, RunFolder, output_option
from lrsearch.core.errors import InputError

_CSV_HELP = "Print history, branches, rounds, lineage, effects or fold_scores as CSV."
_STUDY_HELP = "Print a study that has the found settings and does not search."


def show(
    folder: RunFolder,
    as_json: AsJson = False,
    table: Annotated[str | None, typer.Option("--csv", metavar="TABLE", help=_CSV_HELP)] = None,
    as_study: Annotated[bool, typer.Option("--study", help=_STUDY_HELP)] = False,
) -> None:
    """Print what a run tried and what it found."""
    from lrsearch.api.result import load
    from lrsearch.cli.closing import closing_text
    from lrsearch.cli.printing import rounds_text

    if as_json + as_study + bool(table) > 1:
        raise InputError("Give only one of --json, --csv and --study.")
    result = load(folder)
    if as_json:
        print(json.dumps(result.summary, indent=2))
    elif as_study:
        if (study := result.best_study) is None:
            raise InputError(f"{folder} has no trained weights that beat those it started from.")
        print(study, end="")
    elif table is not None:
        print(result.to_csv(table), end="")
    else:
        print(f"{rounds_text(result)}\n\n{closing_text(result, in_full=True)}")


def report(
    folder: RunFolder,
    output: Annotated[
        Path | None, output_option("FILE.html", "By default DIR/report.html.")
    ] = None,
) -> None:
    """Write a run's report: one HTML file that works offline."""
    from lrsearch.api.result import load

    print(load(folder).report(output))


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    as_json: AsJson = False,
    output: Annotated[Path | None, output_option("FILE.html", "Also write an HTML page.")] = None,
) -> None:
    """Put several runs, or a run's folds, side by side."""
    from lrsearch.api import comparing
    from lrsearch.cli.printing import comparison_text

    comparison = comparing.compare(folders)
    if output:
        print(f"Wrote {comparison.report(output)}.", file=sys.stderr)
    summary = comparison.summary
    print(json.dumps(summary, indent=2) if as_json else comparison_text(summary))


def dashboard(
    folder: RunFolder,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Use TensorBoard.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
) -> None:
    """Serve a run in optuna-dashboard, to this machine only."""
    from lrsearch.analysis import dashboards
    from lrsearch.api.result import load, stored_runs

    viewer = dashboards.tensorboard if tensorboard else dashboards.optuna_dashboard
    app = viewer(folder, stored_runs(load(folder)))
    with dashboards.DashboardServer(app, port) as server, suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        print("Open that address in a browser. Ctrl-C stops the server.", file=sys.stderr)
        server.serve_forever()
