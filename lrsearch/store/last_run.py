"""The record of a tuned script's last run, which comes after the search and outside its rounds."""

from pathlib import Path

from lrsearch.core.script_facts import LastRun
from lrsearch.store import files

_NAME = "last-run.json"


def read_last_run(folder: Path) -> LastRun | None:
    """None if it has never been started."""
    path = files.inside(folder, _NAME)
    try:
        return files.from_json(LastRun, path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise files.DamagedError(
            f"{path} is damaged. Delete it to run the script again."
        ) from error


def write_last_run(folder: Path, record: LastRun) -> None:
    files.write_text(files.inside(folder, _NAME), files.to_json(record) + "\n")
