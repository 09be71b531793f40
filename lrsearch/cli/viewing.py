"""Commands that look at a run. None of them imports torch."""

import json

import typer

from lrsearch.cli.options import AsJson, RunFolder

commands = typer.Typer()


@commands.command()
def show(folder: RunFolder, as_json: AsJson = False) -> None:
    """Print a run's rounds and summary."""
    from lrsearch.api.result import load
    from lrsearch.cli.text import closing_text

    result = load(folder)
    print(json.dumps(result.summary, indent=2) if as_json else closing_text(result))
