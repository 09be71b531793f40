"""What is refused by name, what is listed as left out, and what becomes a setting."""

import dataclasses
from pathlib import Path
from types import MethodType

import pytest
import torch
import transformers as hf

import lrsearch
from lrsearch.adapters.huggingface.review import is_known
from lrsearch.core.errors import InputError
from tests.adapters.trainers import model, trainer

share = 0.0


def refusal(given):
    with pytest.raises(InputError, match="cannot search this Trainer") as caught:
        lrsearch.from_trainer(given)
    return str(caught.value)


@pytest.mark.skipif(hf.__version__ < "5", reason="transformers 4 itself differs here")
def test_every_argument_of_the_installed_version_has_been_decided():
    fields = dataclasses.fields(hf.Seq2SeqTrainingArguments)
    assert [field.name for field in fields if not is_known(field.name)] == []


def test_an_argument_of_a_later_version_is_refused_once_it_is_set(monkeypatch):
    later = dataclasses.make_dataclass("Later", [("mixup", float, 0.5)])
    monkeypatch.setattr(
        hf.Seq2SeqTrainingArguments, "__dataclass_fields__", later.__dataclass_fields__
    )
    given = trainer()
    given.args.mixup = 0.5
    lrsearch.from_trainer(given)
    given.args.mixup = 0.0
    assert "- mixup: lrsearch does not know" in refusal(given)


class Adversarial(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs) + super().training_step(model, inputs)


def test_all_that_is_refused_is_named_at_once():
    given = trainer(cls=Adversarial, parts={"eval_dataset": None}, resume_from_checkpoint="old")
    given.args.deepspeed, given.args.fsdp, given.args.optim = "zero.json", True, "lomo"
    given.evaluate = MethodType(lambda self: {}, given)
    named = [line.partition(":")[0] for line in refusal(given).splitlines()[1:]]
    assert named == [
        *("- eval_dataset", "- deepspeed", "- fsdp", "- resume_from_checkpoint", "- optim=lomo"),
        *("- Adversarial.evaluate", "- Adversarial.training_step"),
    ]


def test_an_optimizer_of_other_parameters_is_refused():
    optimizer = torch.optim.SGD(model("classes").parameters())
    assert "- optimizers" in refusal(trainer(parts={"optimizers": (optimizer, None)}))


def test_a_wrong_object_names_the_way_out():
    with pytest.raises(InputError, match=r"takes a transformers\.Trainer, not Bert"):
        lrsearch.from_trainer(model("classes"))
    for task in (trainer(), trainer):
        with pytest.raises(InputError, match=r"lrsearch\.from_trainer\(trainer\)"):
            lrsearch.search(task=task, epochs=1)


def test_a_best_metric_that_is_not_computed_is_refused_before_training():
    given = trainer(parts={"compute_metrics": lambda _: {"f1": 0.5}}, metric_for_best_model="f2")
    with pytest.raises(InputError, match="no 'valid_f2'; did you mean 'valid_f1'"):
        lrsearch.search(task=lrsearch.from_trainer(given), output="run")
    assert not Path("run/rounds.jsonl").exists()


def test_evaluation_data_without_labels_is_named():
    with pytest.raises(InputError, match=r"no labels in its evaluation data.*\['labels'\]"):
        lrsearch.search(
            task=lrsearch.from_trainer(trainer(parts={"eval_dataset": [{"input_ids": [2]}]}))
        )


def freeze(network):
    for parameter in network.parameters():
        parameter.requires_grad = False


class Freezes(hf.TrainerCallback):
    def on_epoch_begin(self, args, state, control, **kwargs):
        if state.epoch > 5:
            freeze(kwargs["model"].bert)


class Stops(hf.TrainerCallback):
    def on_log(self, args, state, control, logs=None, **_):
        control.should_training_stop = logs["loss"] < 0.1


class LowersTheRate(hf.TrainerCallback):
    def on_step_end(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups:
            group["lr"] *= 0.9


class Clamps(hf.TrainerCallback):
    def __init__(self):
        self.layer = torch.nn.Linear(2, 2)

    def on_step_end(self, *_, **__):
        self.layer.weight.data.clamp_(-1, 1)


class SetsAGlobal(hf.TrainerCallback):
    def on_epoch_end(self, *_, **__):
        global share
        share += 0.1


@pytest.mark.parametrize("callback", [Freezes, Stops, LowersTheRate, Clamps, SetsAGlobal])
def test_a_callback_that_alters_training_is_refused(callback):
    parts = {"callbacks": [callback], "compute_loss_func": lambda outputs, *_, **__: share}
    assert f"- {callback.__name__}: its on_" in refusal(trainer(parts=parts))


class Records(hf.TrainerCallback):
    def __init__(self):
        self.rows = {}

    def on_log(self, args, state, control, logs=None, optimizer=None, **_):
        logs["rate"] = optimizer.param_groups[0]["lr"]
        self.rows[state.global_step] = dict(logs)
        print(f"epoch {state.epoch}", logs)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norm = sum(p.grad.norm().item() for p in model.parameters() if p.grad is not None)


class Saves(hf.TrainerCallback):
    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_save = True
        kwargs["model"].save_pretrained(Path(args.output_dir) / "adapter")
        return control


class Logging(hf.Trainer):
    def log(self, logs, *rest):
        super().log(logs | {"more": 1}, *rest)


def test_what_only_logs_or_saves_is_listed_once_and_never_runs(capsys):
    parts = {"callbacks": [Records, Saves]}
    arguments = {"lr_scheduler_type": "cosine", "warmup_steps": 3, "auto_find_batch_size": True}
    task = lrsearch.from_trainer(trainer(cls=Logging, parts=parts, **arguments))
    lrsearch.search(task=task, epochs=1, strategy="fixed")
    shown = " ".join("".join(capsys.readouterr()).split())
    assert shown.count("scheduler") == shown.count("Left out") == 1
    assert "(cosine after 3 warm-up steps) is set aside" in shown
    assert "checkpoints, auto_find_batch_size, Logging.log, Records, Saves." in shown
    assert list(Path("trainer").iterdir()) == []


def test_early_stopping_becomes_the_patience():
    parts = {"callbacks": [hf.EarlyStoppingCallback(3)]}
    arguments = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
    task = lrsearch.from_trainer(trainer(parts=parts, num_train_epochs=50, **arguments))
    assert "patience of 2 epochs" in task.notes[-1]  # 12 steps, at 7 an epoch
    result = lrsearch.search(task=task, strategy="fixed", envelope="constant", quiet=True)
    assert result.summary["epochs_run"] == result.summary["best_epoch"] + 2 < 50


def test_the_batches_of_several_gpus_run_as_one():
    given = trainer()
    given.args._n_gpu, given._train_batch_size = 2, 8  # as on a machine with two
    task = lrsearch.from_trainer(given)
    batch = next(iter(task.train_loader))
    assert len(batch["labels"]) == 8
    assert task.step(task.model, batch)["loss"] == given.model(**batch).loss
    assert "DataParallel" in task.notes[-1]
