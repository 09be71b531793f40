"""Real commands in real interpreters: launchers, frameworks, shells and other environments."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import lrsearch
from benchmarks.scripts.forked import by_hand
from lrsearch import InputError
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.execution.scripts.own_run import run_to_the_end
from lrsearch.execution.scripts.survey import survey
from tests.devices.pretend import __file__ as pretend_file
from tests.scripts.tools import (
    copy_style,
    files,
    launcher_of,
    losses_of_a_trial,
    printed_losses,
    run_whole,
    scored,
    study_of,
    write,
    write_loop,
)

HAS_THE_HOOK = "import sys; print('hook', '_lrsearch' in sys.modules, getattr(sys, 'mine', None))"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "python -u -m train",
        "env PYTHONPATH=mine python train.py",
        "sh -c 'export PYTHONPATH=mine; cd . && python3 train.py | cat'",
        "python parent.py",
    ],
)
def test_the_hook_arrives_beside_the_users_own_sitecustomize(command, monkeypatch):
    Path("mine").mkdir()
    write("mine/sitecustomize.py", "import sys; sys.mine = 'ran'")
    write("train.py", HAS_THE_HOOK)
    write(
        "parent.py",
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, 'train.py'], env={'PYTHONPATH': 'mine'})",
    )
    monkeypatch.setenv("PYTHONPATH", "mine")
    assert run_whole(*study_of(command=command).command) == "hook True ran\n"


def test_a_python_that_the_hook_cannot_reach_is_stopped():
    write("train.py", "import time; time.sleep(600)")
    with pytest.raises(InputError, match="replaces PYTHONPATH"):
        run_whole("sh", "-c", f"PYTHONPATH=src {sys.executable} train.py")


def test_the_last_run_makes_no_device_wait(forks, capfd):
    before = f"""
        sys.path.insert(0, {str(Path(pretend_file).parents[2])!r})
        from tests.devices.pretend import pretend_gpu
        with pretend_gpu() as gpu:
            weight = torch.ones(4, device="cuda", requires_grad=True)
            optimizer = torch.optim.SGD([weight], 0.125)
            gpu.forbids_waits = True
            for _ in range(3):
                weight.sum().backward()
                optimizer.step()
            gpu.forbids_waits = False
            print("moved to", weight[0].item())
    """
    write_loop(steps=0, before=before)
    last = run_to_the_end(study_of(), ScriptFacts(peaks=[[0.125]]), {"lr": 0.25}, Path.cwd())
    assert (last.exit_code, last.steps) == (0, 3)
    assert capfd.readouterr().out == f"moved to {1 - 0.25 * (1 + 2 + 3)}\n"


@pytest.mark.slow
def test_another_environment_without_lrsearch_and_workers_that_are_spawned(tmp_path_factory, forks):
    """It borrows the folder of the installed libraries, but not the link to lrsearch in there."""
    venv.create(other := tmp_path_factory.mktemp("other"), symlinks=os.name != "nt")
    [libraries] = other.glob("**/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = other / "bin" / "python3"
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.run([python, "-c", "import lrsearch"], env=clean).returncode
    copy_style("by_epochs")
    with launcher_of(python, "train.py", 0.125, "--workers", "spawn") as launcher:
        losses = losses_of_a_trial(launcher, 20, factor=2)
    assert files().keys() == {"train.py"}
    assert losses == pytest.approx(printed_losses(by_hand("train.py", 0.25))[:20])


RANKS = {
    "torchrun": """
        import os, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(100):
            optimizer.zero_grad()
            model(torch.tensor([int(os.environ["RANK"]) + 1.0])).square().sum().backward()
            optimizer.step()
            torch.save(step, "rank-" + os.environ["RANK"])
    """,
    "accelerate": """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, optimizer)
        for step in range(200):
            with accelerator.accumulate(model):
                x = torch.tensor([accelerator.process_index + 1.0])
                accelerator.backward(model(x).square().sum())
                optimizer.step()
                optimizer.zero_grad()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher_name", RANKS)
def test_all_ranks_take_the_factor_and_their_losses_are_averaged(launcher_name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = {
        "torchrun": f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        f"--main_process_port {port}",
    }[launcher_name].split()
    write(
        "train.py",
        f"""
        import torch
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        {RANKS[launcher_name]}""",
    )
    facts = ScriptFacts(steps=100, peaks=[[0.01]], start_losses=(2.5,))
    with launcher_of(*words, "train.py") as launcher:
        [result] = scored(launcher, facts, 0.02, 20)
    weights = 0.9 ** torch.arange(17.0)  # the mean loss is 2.5 w^2, so a step takes a tenth
    assert result.train["loss"] == pytest.approx(float((2.5 * weights[:16] ** 2).mean()))
    assert result.valid["mean"]["loss"] == pytest.approx(float(2.5 * weights[8:].mean() ** 2))
    assert files().keys() == {"train.py"}


def save_a_language_model():
    import tokenizers
    import transformers

    words = ["<end>", *"abcdefgh"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "a")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ends = {"eos_token": "<end>", "pad_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **ends).save_pretrained("model")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": len(words)}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("model")


@pytest.mark.slow
def test_trl_sft(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_a_language_model()
    Path("texts").mkdir()
    write("texts/train.jsonl", 64 * (json.dumps({"text": "a b c d e f g h"}) + "\n"))
    command = (
        "trl sft --model_name_or_path model --dataset_name texts --output_dir out --use_cpu "
        "--bf16 false --learning_rate 1e-4 --num_train_epochs 10 --warmup_steps 20 --save_steps 5 "
        "--gradient_accumulation_steps 2"
    )
    before = files()
    with launcher_of(command=command) as launcher:
        facts = survey(launcher, {})
        [result] = scored(launcher, facts, 0.03, 20)
    assert (facts.steps, facts.steps_from, facts.own_rate) == (40, "its trainer", 1e-4)
    assert result.valid["mean"]["loss"] < facts.start_losses[0] / 2
    assert files() == before


@pytest.mark.slow
def test_a_trainer_script_is_tuned(forks):
    from transformers import Trainer  # noqa: F401 (so that each fork has it)

    save_a_language_model()
    write(
        "train.py",
        """
        import transformers
        rows = [{"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, 4, 5]}] * 64
        options = transformers.TrainingArguments(
            "out", max_steps=40, learning_rate=1e-3, use_cpu=True, eval_strategy="epoch"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained("model")
        transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows[:8]).train()
        """,
    )
    result = lrsearch.tune("python train.py", metric=r"'eval_loss': (\S+)", quiet=True)
    assert result.best_params["lr_factor"] >= 2
    assert result.summary["script"]["steps"] == 40
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-40"]


@pytest.mark.slow
def test_a_lightning_cli_is_tuned(forks):
    import lightning.pytorch.cli  # noqa: F401 (so that each fork has it)

    write(
        "train.py",
        """
        import lightning, torch
        from lightning.pytorch.cli import LightningCLI

        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, x):
                return (self.layer(x) - x.sum(1, keepdim=True)).square().mean()

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.randn(80, 4), 4)

        LightningCLI(Line)
        """,
    )
    words = "fit --optimizer SGD --optimizer.lr 0.01 --trainer.max_epochs 4"
    words += " --trainer.accumulate_grad_batches 2 --trainer.accelerator cpu"
    result = lrsearch.tune(f"python train.py {words}", quiet=True)
    assert result.best_params["lr_factor"] >= 4
    assert result.summary["script"]["last_run"]["steps"] == 40
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]
    assert "40 steps, as its trainer shows" in (result.folder / "run.log").read_text()
