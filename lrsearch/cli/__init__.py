"""The `lrsearch` command: argument parsing and printing only.

Results go to standard output and progress to standard error. Commands import what they need when
they run, so that `--help` is quick.
"""

import io
import sys
import traceback
from typing import Annotated

import typer

from lrsearch.cli import inference, running, studies, tune_command, viewing
from lrsearch.config.secrets import scrub
from lrsearch.core.caller import called_as_a_command
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.version import __version__

app = typer.Typer(
    name="lrsearch",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# After the first word of the user's command, every option is that command's.
app.command(context_settings={"allow_interspersed_args": False})(tune_command.tune)
for command in (
    *(studies.init, studies.check, studies.schema, running.run, running.find_lr),
    *(running.verify, running.extend, running.replay),
    *(viewing.show, viewing.report, viewing.compare, viewing.dashboard),
    *(inference.test, inference.predict, inference.export, inference.profile),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lrsearch {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print version.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Search the learning rate and other hyperparameters while the model trains.

    Exit codes: 0 done, 1 the run failed, 2 bad input, 130 interrupted.
    """


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or pipe gets UTF-8, also on Windows. A terminal escapes what it cannot show.
            is_data = stream is sys.stdout and not stream.isatty()
            stream.reconfigure(encoding="utf-8" if is_data else None, errors="backslashreplace")
    try:
        with called_as_a_command():
            app(arguments, prog_name="lrsearch")
    except (InputError, RunError) as error:
        print(scrub(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception:
        print(scrub(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
