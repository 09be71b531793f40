import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch.cli import main
from tests.tiny import ROOT, command, same_weights

TASK = "from tests.store.small import make_task\n"


@pytest.fixture
def study():
    Path("work").mkdir()
    Path("work/train.py").write_text(TASK)
    Path("work/demo.yaml").write_text("epochs: 6\ntask: {name: train.py:make_task, width: 8}\n")
    return "work/demo.yaml"


def test_a_newcomers_first_minutes():
    assert command("init").code == 0
    assert command("init").code == 2  # it never overwrites
    checked = command("check", "study.yaml")
    assert all(word in checked.out for word in ("is valid", "time", "memory"))
    assert not Path("runs").exists()

    ran = command("run", "study.yaml", "--set", "epochs=3")
    assert ran.code == 0
    assert "round 2" in ran.err.lower()
    assert "round 2" not in ran.out
    assert str(Path("runs/study/best.pt")) in ran.out and "lrsearch export" in ran.out
    assert "epochs:" not in ran.out and len(ran.out.splitlines()) < 20
    result = lrsearch.load("runs/study")
    assert json.loads(command("show", "runs/study", "--json").out) == result.summary
    assert result.summary["best_scores"]["valid_accuracy"] > 0.85
    assert result.class_to_index["7"] == 7
    assert same_weights(result.model.state_dict(), torch.load("runs/study/best.pt"))
    assert "torch" in json.loads(Path("runs/study/environment.json").read_text())["packages"]


def test_the_same_command_returns_a_finished_run_and_fresh_starts_beside_it(study):
    Path(study).write_text("{epochs: 1, task: 'train.py:make_task', search: fixed}")
    assert command("run", study, "--quiet").err == ""
    before = Path("runs/demo/rounds.jsonl").read_bytes()
    assert "already finished" in command("run", study).err
    assert command("run", study, "--fresh").code == 0
    assert Path("runs/demo/rounds.jsonl").read_bytes() == before
    assert lrsearch.load("runs/demo-2").summary["status"] == "finished"


def test_what_comes_after_a_run(study):
    command("run", study)
    found = lrsearch.load("runs/demo")
    assert command("replay", "runs/demo", "--to", "best").code == 0
    assert same_weights(lrsearch.load("runs/demo-replay").state_dict(), found.state_dict())
    assert command("replay", "runs/demo", "--study", study, "--epochs", 2, "-o", "short").code == 0
    assert lrsearch.load("short").summary["epochs_run"] == 2

    scores = json.loads(command("test", "runs/demo", "--split", "valid", "--json").out)
    assert scores == {"valid_loss": found.summary["best_value"]}
    assert "no test data" in command("test", "runs/demo").err
    rows = json.loads(command("profile", "runs/demo", "--batch-size", 3, "--json").out)
    assert [row["batch_size"] for row in rows] == [3]
    assert json.loads(command("find-lr", study, "--json").out)["lr"] > 0


def test_folds_report_their_mean_and_spread():
    Path("s.yaml").write_text(
        "{epochs: 1, data: {name: digits, limit: 90}, model: mlp, folds: 3, search: fixed}"
    )
    assert "±" in command("run", "s.yaml").out
    result = lrsearch.load("runs/s")
    values = torch.tensor([fold.summary["best_value"] for fold in result.folds], dtype=float)
    assert result.summary["best_value"] == pytest.approx(values.mean().item())
    assert result.summary["best_value_std"] == pytest.approx(values.std().item())
    assert result.history.fold.tolist() == [1, 2, 3]
    assert lrsearch.test(result, split="valid")["valid_loss"] == pytest.approx(values.mean().item())


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochz=1", "did you mean 'epochs'"),
        ("task.widht=1", "task.widht"),
        ("task=train.py:make_tusk", "did you mean 'make_task'"),
        ("task=trian.py:make_task", "did you mean 'train.py'"),
        ("monitor=valid_los", "did you mean 'valid_loss'"),
        ("device=cuda:99", "not available"),
    ],
)
def test_bad_input_exits_with_2_before_any_training(study, assignment, message):
    Path("work/train.py").write_text(
        "from tests import tiny\ndef make_task(width=8):\n    return tiny.make_task(width=width)"
    )
    printed = command("run", study, "--set", assignment)
    assert (printed.code, printed.out) == (2, "")
    assert message in printed.err
    assert "Traceback" not in printed.err
    assert not Path("runs").exists()


def test_a_users_error_exits_with_1_and_its_own_traceback(study):
    Path("work/train.py").write_text("def make_task(width):\n    return 1 / 0")
    printed = command("run", study)
    assert printed.code == 1
    assert "return 1 / 0" in printed.err


def test_the_schema_describes_the_keys():
    schema = json.loads(command("schema").out)
    assert "epochs" in schema["properties"]
    assert "gammas" in schema["$defs"]["SearchSettings"]["properties"]


QUICK = """
import contextlib, sys
from lrsearch.cli import main
for words in (["--help"], ["--version"], ["schema"], ["run", "missing.yaml"]):
    with contextlib.suppress(SystemExit):
        main(words)
assert "torch" not in sys.modules
"""


def test_quick_commands_do_not_import_torch():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", QUICK], env=environment, check=True, capture_output=True)


def test_redirected_results_are_utf_8_whatever_the_systems_encoding(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        main(["--version"])
    print("猫", flush=True)
    assert stream.buffer.getvalue().decode().split()[-1] == "猫"
