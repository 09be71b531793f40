"""`lrsearch tune` from end to end, as a command and as a function."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import psutil
import pytest

import lrsearch
from benchmarks.scripts.forked import by_hand, forking
from lrsearch import InputError
from lrsearch.cli import main
from tests.scripts.tools import files, write, write_loop

NO_OPTIMIZER = """
import math, sys
values = dict(word.split("=") for word in sys.argv[1:])
score = math.log(float(values["lr"]) / 0.03) ** 2 + math.log(float(values.get("wd", 1))) ** 2
print(values, file=open("log.txt", "a"))
print("score", score)
"""
SAVES = {
    "before": "if os.path.exists('last.pt'): weight.data = torch.load('last.pt')",
    "last": "if step % 10 == 0: torch.save(weight.data, 'last.pt'); "
    "print(step, file=open('log.txt', 'a'))",
    "after": "print('final', weight.tolist())",
}


def command(capfd, *words):
    """The exit code, the output and the error output."""
    with pytest.raises(SystemExit) as ending:
        main([*map(str, words)])
    return ending.value.code, *capfd.readouterr()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A script that resumes from its checkpoint and appends to a log, tuned and run."""
    with chdir(folder := tmp_path_factory.mktemp("tuned")), forking():
        write_loop(2**-7, **SAVES)
        write("log.txt", "an earlier run\n")
        result = lrsearch.tune(
            ["python", "train.py"], steps=200, output=folder / "runs/tune-train", quiet=True
        )
    return folder, result


def test_the_files_are_those_of_one_run_at_the_chosen_rate(tuned, forks):
    folder, result = tuned
    rate, factor = result.best_params["lr"], result.best_params["lr_factor"]
    assert 0.1 <= rate <= 0.7
    assert (result.best_params.keys(), factor) == (
        {"lr", "lr_factor"},
        pytest.approx(rate / 2**-7, rel=0.01),
    )
    assert result.summary["script"]["last_run"]["steps"] == 200
    assert 2**-7 in set(result.branches.lr)
    write_loop(rate, **SAVES)
    write("log.txt", "an earlier run\n")
    by_hand("train.py")
    assert files() | {"train.py": None} == files(folder) | {"train.py": None}


def test_the_folder_can_be_shown_reported_and_compared(tuned, capfd):
    result = tuned[1]
    code, shown, _ = command(capfd, "show", result.folder)
    assert code == 0
    assert f"write {result.best_params['lr']:.3g} in place of 0.00781 in the script" in shown
    assert (
        json.loads(command(capfd, "show", result.folder, "--json")[1])["best_params"]
        == result.best_params
    )
    assert "in place of 0.00781" in result.report("report.html").read_text("utf-8")
    assert "in place of 0.00781" in result._repr_html_()
    assert len(lrsearch.compare([result.folder, result.folder]).summary["runs"]) == 2
    assert (
        len(result.to_optuna().trials) == len(result.branches) == result.summary["script"]["trials"]
    )
    assert not (result.folder / "best.pt").exists()


@pytest.mark.parametrize(
    "words",
    ["predict new.csv", "test", "replay", "verify", "extend --epochs 3", "export -o x", "profile"],
)
def test_commands_that_need_a_model_say_why_not(tuned, capfd, words):
    name, *options = words.split()
    write("new.csv", "a\n1\n")
    code, _, error = command(capfd, name, tuned[1].folder, *options)
    assert (code, "holds the trials of a script" in error) == (2, True), error


@pytest.mark.slow
def test_no_train_then_a_failed_run_then_a_good_one(forks, capfd):
    write_loop(
        0.25,
        steps=30,
        after="print('done'); open('made', 'a').write('x'); sys.exit(int(open('code').read()))",
    )
    write("code", "3")
    words = ("tune", "--steps", 30, "--set", "search.bracket=false", "--", "python", "train.py")
    code, output, _ = command(capfd, "tune", "--no-train", *words[1:])
    assert (code, "done\n" in output, Path("made").exists()) == (0, False, False)
    rounds = Path("runs/tune-train/rounds.jsonl").read_bytes()
    code, output, _ = command(capfd, *words)
    assert (code, output.startswith("done\n"), "exited with code 3" in output) == (3, True, True)
    write("code", "0")
    assert command(capfd, *words)[0] == command(capfd, *words)[0] == 0
    assert Path("made").read_text() == "xx"
    assert Path("runs/tune-train/rounds.jsonl").read_bytes() == rounds

    write_loop(0.5, steps=30)
    assert "the file train.py" in command(capfd, "tune", "-o", "runs/tune-train", *words[1:])[2]
    assert "runs/tune-train-2" in command(capfd, "tune", "--no-train", *words[1:])[1]


@pytest.mark.slow
def test_a_script_that_ends_sooner_and_exits_on_a_bad_loss(forks, caplog):
    write_loop(4.0, steps=25, last="if loss > 1e3: raise ValueError('the loss has blown up')")
    result = lrsearch.tune("python train.py", steps=10_000)
    assert "ends after 25 steps" in caplog.text
    assert 0.1 <= result.best_params["lr"] <= 1
    assert "diverged" in set(result.branches.state)
    assert result.summary["script"]["steps"] == 25


@pytest.mark.slow
def test_a_study_with_values_in_its_command_needs_no_optimizer(capfd):
    Path("work").mkdir()
    write("work/train.py", NO_OPTIMIZER)
    write(
        "work/study.yaml",
        r"""
        command: [python, train.py, "lr={lr}", "wd={wd}"]
        metric: 'score (\S+)'
        search: {space: {wd: {low: 0.01, high: 10, log: true}}}
        """,
    )
    code, output, _ = command(capfd, "run", "work/study.yaml")
    result = lrsearch.load("runs/study")
    found = result.best_params
    assert (code, found.keys()) == (0, {"lr", "wd"})
    assert 0.01 < found["lr"] < 0.1
    assert result.summary["best_value"] == result.branches.score.min()
    assert result.branches.wd.nunique() > 3
    assert f"run: python train.py lr={found['lr']} wd={found['wd']}" in output
    assert (
        Path("work/log.txt").read_text()
        == f"{ {name: str(value) for name, value in found.items()} }\n"
    )


@pytest.mark.slow
def test_a_metric_that_rises_must_be_called_so(forks):
    write_loop(
        0.1, steps=60, last="if step % 10 == 9: print('fit', -float((weight.detach() - 1).norm()))"
    )
    keys = {"steps": 60, "metric": r"fit (\S+)", "bracket": False, "train": False}
    with pytest.raises(InputError, match="--direction max"):
        lrsearch.tune("python train.py", **keys)
    assert lrsearch.tune("python train.py", direction="max", **keys).best_params["lr"] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words", "expected"),
    [
        ("", "-- no-such-program", "There is no command 'no-such-program'"),
        ("", "-- train.py", "write: python train.py"),
        ("", "-- docker run x", "Put lrsearch inside"),
        (
            "print('last words'); 1 / 0",
            "",
            r"code 1 before its first step(?s:.*)last words(?s:.*)ZeroDivision",
        ),
        ("print('all done')", "", r"without a step of a torch optimizer(?s:.*)all done"),
        ("input('Sure?')", "", "pipe its answers"),
        (
            "import time; print('wait'); time.sleep(600)",
            "--timeout 2s",
            r"no optimizer step in 2(?s:.*)wait",
        ),
        (
            "print('loss 1')",
            r"--metric val(\S+) -- python train.py {lr}",
            r"found no number(?s:.*)loss 1",
        ),
        ("", r"--metric val\S+", "one pair of parentheses"),
        ("", "--metric val(", "not a regular expression"),
        ("", "-- python train.py --decay={wd}", r"has \{wd\}, so give its values"),
        ("", "--set search.space.wd=[1,2]", r"write \{wd\} there"),
        ("", "--set epochs=3", "does not apply to a command"),
        ("", "--steps 0", "steps"),
        ("import time; time.sleep(600)", "-- python -I train.py", "-I, -E and -S"),
    ],
)
def test_bad_input_gets_its_cause(capfd, script, words, expected):
    write("train.py", script)
    words = words if "-- " in words else f"{words} -- python train.py"
    code, _, error = command(capfd, "tune", *words.split())
    assert code == 2
    assert re.search(expected, error), error
    assert list(Path().iterdir()) == [Path("train.py")]


@pytest.mark.slow
def test_a_fault_of_the_script_in_later_steps_is_shown(forks):
    write_loop(0.1, first="assert step < 15, 'a bug in validation'")
    with pytest.raises(InputError, match="a bug in validation"):
        lrsearch.tune("python train.py", steps=200, bracket=False)


def test_a_script_that_deletes_the_run_folder_is_stopped():
    write("train.py", f"import shutil; shutil.rmtree('runs', ignore_errors=True)\n{NO_OPTIMIZER}")
    with pytest.raises(InputError, match="choose another with --output"):
        lrsearch.tune("python train.py lr={lr}", metric=r"score (\S+)")
    assert lrsearch.load("runs/tune-train").summary["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_second_start_goes_on_and_each_launch_gets_the_piped_input(number, tmp_path_factory):
    launches = tmp_path_factory.mktemp("outside") / "launches"
    write(
        "train.py",
        f"""
        import os, subprocess, sys, time
        assert sys.stdin.read() == "the data"
        open("log.txt", "a").write("started ")
        open({str(launches)!r}, "a").write(f"{{os.getpid()}} ")
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open({str(launches)!r}, "a").write(f"{{daemon.pid}} ")
        if len(open({str(launches)!r}).read().split()) == 8:
            os.kill(os.getppid(), {int(number)})
            time.sleep(600)
        exec({NO_OPTIMIZER!r})
        """,
    )
    words = [
        "tune",
        *("--set", "checkpoint_every=0"),
        "--allow",
        launches,
        "--metric",
        r"score (\S+)",
        "--",
        "python",
        "train.py",
        "lr={lr}",
    ]
    options = {"input": "the data", "text": True, "capture_output": True}
    options["env"] = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    first = subprocess.run([sys.executable, "-m", "lrsearch", *words], **options)
    assert first.returncode == (130 if number == signal.SIGINT else -number), first.stderr
    second = subprocess.run([sys.executable, "-m", "lrsearch", *words], **options)
    assert second.returncode == 0, second.stderr
    assert Path("log.txt").read_text() == "started {'lr': '0.032'}\n"
    assert sorted(map(str, Path().iterdir())) == ["log.txt", "runs", "train.py"]
    processes = list(map(int, launches.read_text().split()))
    trials = lrsearch.load("runs/tune-train").summary["script"]["trials"]
    assert len(processes) == 2 * (trials + 2)  # the one that was cut short, and the last run
    living = (psutil.Process(pid) for pid in processes if psutil.pid_exists(pid))
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in living)
