"""Run the CUDA tests, then measure memory and speed beside a plain loop, and write one table."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.gpu_check.measures import Row, measure
from benchmarks.gpu_check.workloads import WORKLOADS
from tests.devices.pretend import pretend_gpu

ROOT = Path(__file__).parents[2]
_TEST_SECONDS = 360
_OUTCOMES = {"failure": "FAILED", "error": "FAILED", "skipped": "skipped"}


def run_tests(is_tiny: bool) -> Iterator[Row]:
    """In a process of their own, so that they leave nothing on the GPU."""
    environment = os.environ | ({"LRSEARCH_PRETEND_GPU": "1"} if is_tiny else {})
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", f"--junitxml={report}"]
        command += ["tests/training/test_cuda.py"] if is_tiny else []
        try:
            subprocess.run(command, cwd=ROOT, env=environment, stdout=2, timeout=_TEST_SECONDS)
            cases = list(ElementTree.parse(report).iter("testcase"))
        except (subprocess.TimeoutExpired, FileNotFoundError):
            yield Row("the CUDA tests", f"FAILED: they crashed or took over {_TEST_SECONDS} s")
            return
    for case in cases:
        outcome = next((_OUTCOMES[each.tag] for each in case if each.tag in _OUTCOMES), "passed")
        yield Row(case.attrib["name"].removeprefix("test_").replace("_", " "), outcome)


def table(rows: list[Row]) -> str:
    heading = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    lines = [(heading, "result", "over the plain loop"), ("---",) * 3, *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="try this code on the pretend GPU; its figures mean nothing",
    )
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. To try this code without one, add --tiny.")
    rows = list(run_tests(options.tiny))
    with pretend_gpu() if options.tiny else nullcontext():
        for name, make in WORKLOADS.items():
            print(f"Measuring the {name}.", file=sys.stderr)
            rows += measure(
                name, lambda make=make: make(options.tiny), epochs=1 if options.tiny else 4
            )
        text = table(rows)
    options.output.write_text(text, encoding="utf-8")
    print(f"{text}\nThis table is in {options.output}.")
    return int(any(row.result.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
