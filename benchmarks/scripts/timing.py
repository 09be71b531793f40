"""python -m benchmarks.scripts.timing: what the hook adds to a step, and to starting a process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lrsearch.config.source import StudySource
from lrsearch.core.script import ScriptFacts
from lrsearch.execution.scripts.last_run import run_to_the_end
from lrsearch.execution.scripts.trial import open_launcher

SCRIPT = """
import json, time, timeit, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([{"params": [weight]}, {"params": [weight.detach().clone()]}], 0.1)

def from_deep_in_a_framework(depth=30):
    if depth:
        return from_deep_in_a_framework(depth - 1)
    return min(timeit.repeat(optimizer.step, number=500, repeat=10)) / 500

optimizer.step()
print(json.dumps([time.time(), from_deep_in_a_framework()]), file=open("times", "w"))
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, words = Path(name), [sys.executable, "train.py"]
        (folder / "train.py").write_text(SCRIPT)
        study = StudySource({"command": words}, folder).validate()
        began = time.time()
        subprocess.run(words, cwd=folder, check=True)
        started, plain = json.loads((folder / "times").read_text())
        print(f"by hand: {started - began:.1f} s to the first step")
        with open_launcher(study, folder) as launcher:
            began = time.time()
            with launcher.trial({}, factor=2) as trial:
                trial.wait(600)
            print(f"a trial of one step, with its undoing: {time.time() - began:.1f} s")
        run_to_the_end(study, ScriptFacts(peaks=[[0.1]]), {"lr": 0.2}, folder)
        added = json.loads((folder / "times").read_text())[1] - plain
        print(f"the last run: {added * 1e6:.0f} µs more for a step, or {added / 0.01:.1%} of 10 ms")


if __name__ == "__main__":
    main()
