"""Small scripts, and single trials of them."""

import re
import shutil
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch, TrainRequest
from lrsearch.execution.scripts.executor import ScriptExecutor
from lrsearch.execution.scripts.survey import survey
from lrsearch.execution.scripts.trial import open_launcher

LOOP = """
import math, os, sys, time, torch
{seed}
weight = torch.zeros(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], {rate})
{before}
for step in range({steps}):
    {first}
    loss = ((weight - 1 - 0.1 * torch.randn(4)) ** 2 * torch.tensor([1, 0.3, 0.03, 0.01])).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {last}
{after}
"""


def write(name, text):
    Path(name).write_text(textwrap.dedent(text), "utf-8")


def write_loop(rate=0.01, steps=200, seed="torch.manual_seed(0)", name="train.py", **lines):
    """A noisy bowl, on which SGD does best at rates of 0.1 to 0.7 and diverges above 1."""
    lines = dict.fromkeys(["before", "first", "last", "after"], "") | lines
    lines["before"] = textwrap.dedent(lines["before"])
    write(name, LOOP.format(rate=rate, steps=steps, seed=seed, **lines))


def copy_style(name):
    shutil.copy(Path(__file__).with_name("styles") / f"{name}.py", "train.py")


def printed_losses(text):
    return [float(loss) for loss in re.findall(r"^loss (\S+)$", text, re.MULTILINE)]


def files(root="."):
    """All that is in a folder, but for lrsearch's own."""
    paths = (path for path in Path(root).rglob("*") if path.relative_to(root).parts[0] != "runs")
    return {
        path.relative_to(root).as_posix(): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in paths
        if "__pycache__" not in path.parts
    }


def study_of(*words, **keys):
    return StudySource({"command": words or ["python", "train.py"], **keys}, Path.cwd()).validate()


@contextmanager
def launcher_of(*command, **keys):
    with open_launcher(study_of(*command, **keys), Path.cwd()) as launcher:
        yield launcher


def facts_of(*command, **keys):
    with launcher_of(*command, **keys) as launcher:
        return survey(launcher, {})


def run_whole(*command, **keys):
    """The output of a trial that has no optimizer, and so runs to its end."""
    with launcher_of(*command, **keys) as launcher, launcher.trial({}, factor=1) as trial:
        assert trial.wait(120)
        output = trial.output.path.read_text()
        assert trial.exit_code == 0, output
    return output


def losses_of_a_trial(launcher, steps, **settings):
    with launcher.trial({}, **settings) as trial:
        assert trial.wait(300)
        trial.order(steps)
        assert trial.wait(300)
        assert trial.step == steps, trial.output.tail()
        return trial.losses


def scored(launcher, facts, rate, *ends):
    """The result of a trial at each of these steps."""
    with closing(ScriptExecutor(launcher, facts)) as executor:
        executor.place([Branch(0, None, {"lr": rate})], None)
        results = []
        for end in ends:
            request = TrainRequest((0,), end, ("mean",))
            while not executor.train(request, 1)[0].done:
                pass
            results += executor.score(request)
    return results
