import sys

import cloudpickle
import pytest

import lrsearch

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
