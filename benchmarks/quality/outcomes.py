"""What a run or a method achieved, and the files that keep it, so that the benchmark resumes."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """Losses are inf where training gave no model. Times leave out the test.

    Args:
        cost: Training steps, in plain runs of the task's own length.
        chosen: The rate and whatever else the method settled on.
    """

    valid_loss: float
    test_loss: float
    cost: float
    seconds: float
    cpu_seconds: float
    chosen: dict[str, Any] = field(default_factory=dict)


class Stopwatch:
    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def read(self) -> tuple[float, float]:
        """The seconds so far on the wall, and of this process on the CPU."""
        return time.perf_counter() - self._wall, time.process_time() - self._cpu


def cached(path: Path, measure: Callable[[], Outcome]) -> Outcome:
    if not path.exists():
        text = json.dumps(asdict(measure()))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    return read(path)


def read(path: Path) -> Outcome:
    return Outcome(**json.loads(path.read_text(encoding="utf-8")))
