"""python -m benchmarks.scripts.timing: the CPU time that the hook adds to a step and a start."""

import subprocess
import sys
import tempfile
from pathlib import Path

from lrsearch.config.source import StudySource
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.execution.scripts.own_run import run_to_the_end
from lrsearch.execution.scripts.trial import open_launcher

SCRIPT = """
import time, timeit, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([{"params": [weight]}, {"params": [weight.detach().clone()]}], 0.1)
print(time.process_time())

def from_deep_in_a_framework(depth=30):
    if depth:
        return from_deep_in_a_framework(depth - 1)
    return min(timeit.repeat(optimizer.step, timer=time.process_time, number=500, repeat=10)) / 500

print(from_deep_in_a_framework(), file=open("step", "w"))
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), [sys.executable, "train.py"]
        (folder / "train.py").write_text(SCRIPT)
        study = StudySource({"command": words}, folder).validate()
        start = float(subprocess.run(words, cwd=folder, check=True, capture_output=True).stdout)
        plain = float((folder / "step").read_text())
        with open_launcher(study, folder) as launcher, launcher.trial({}, factor=2) as trial:
            trial.wait(600)
            in_a_trial = float(trial.output.path.read_text())
        print(f"to the first step: {start:.1f} s by hand, and {in_a_trial:.1f} s in a trial")
        run_to_the_end(study, ScriptFacts(peaks=[[0.1]]), {"lr": 0.2}, folder)
        added = float((folder / "step").read_text()) - plain
        print(f"the last run: {added * 1e6:.0f} µs more for a step, or {added / 0.01:.1%} of 10 ms")


if __name__ == "__main__":
    main()
