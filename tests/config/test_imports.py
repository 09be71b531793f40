import sys

import cloudpickle
import pytest

import lrsearch
from lrsearch.config import imports

TASK = """
from tests.tiny import make_task

def make():
    from beside_the_study import RATE  # imported late, while the run is under way
    if RATE < 0:
        raise ValueError("no")
    return make_task()
"""


@pytest.mark.parametrize("rate", [1, -1])
def test_a_study_imports_its_neighbours_and_leaves_no_trace(tmp_path, monkeypatch, rate):
    (folder := tmp_path / "project").mkdir()
    (folder / "own_task.py").write_text(TASK)
    (folder / "beside_the_study.py").write_text(f"RATE = {rate}")
    (folder / "study.yaml").write_text("task: own_task.py:make\nepochs: 1\nsearch: fixed")
    monkeypatch.delitem(sys.modules, "beside_the_study", raising=False)
    before = list(sys.path), cloudpickle.list_registry_pickle_by_value()
    if rate > 0:
        result = lrsearch.run(folder / "study.yaml", quiet=True)
        assert lrsearch.test(result, split="valid")["valid_loss"] > 0
    else:
        with pytest.raises(ValueError, match="no"):
            lrsearch.run(folder / "study.yaml", quiet=True)
    assert (sys.path, cloudpickle.list_registry_pickle_by_value()) == before


SCRIPT = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1, required={required})
AT_IMPORT = parser.parse_args().lr

def make():
    return AT_IMPORT, parser.parse_args().lr
"""


@pytest.mark.parametrize(("program", "rate"), [("lrsearch", 0.1), ("own_script.py", 5)])
def test_a_script_reads_the_command_line_only_if_it_is_its_own(
    tmp_path, monkeypatch, program, rate
):
    (tmp_path / "own_script.py").write_text(SCRIPT.format(required=False))
    monkeypatch.setattr(sys, "argv", [program, "--lr", "5"])
    make = imports.resolve("own_script.py:make", tmp_path, ("task",))
    assert imports.call(make, {}, ("task",)) == (rate, rate)
    assert sys.argv == [program, "--lr", "5"]


def test_a_script_that_requires_arguments_is_refused_with_the_cause(tmp_path):
    (tmp_path / "own_script.py").write_text(SCRIPT.format(required=True))
    with pytest.raises(lrsearch.InputError, match=r"own_script\.py ended .* no command-line"):
        imports.resolve("own_script.py:make", tmp_path, ("task",))
