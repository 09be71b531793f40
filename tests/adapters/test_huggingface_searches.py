"""A task from a Trainer has all that any task has, and PEFT's base is held once."""

import copy
import random
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

import lrsearch
from tests import tiny
from tests.adapters import trainers
from tests.adapters.trainers import ONE_BRANCH, assert_follows, model, search, trainer
from tests.devices.pretend import pretend_gpu
from tests.execution.stage import workers_from


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def noisy_trainer():
    """With dropout, a metric, and groups of 3, 3 and 1 batches."""
    parts = {"model": model("classes", dropout=0.1), "compute_metrics": accuracy}
    return trainer(parts=parts, gradient_accumulation_steps=3, num_train_epochs=2)


def make_task():
    return lrsearch.from_trainer(noisy_trainer())


class Crash(lrsearch.Callback):
    at = None

    def on_batch_end(self, state):
        if state.step == Crash.at:
            raise OSError("the power is off")


def forking_search(**settings):
    settings |= {"strategy": "greedy", "gammas": [0.5, 2], "score": "mean", "horizon": 1.4}
    return search(noisy_trainer(), callbacks=[Crash()], **settings)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("searched"))
        return forking_search(output=folder / "run")


class Records(hf.TrainerCallback):
    """It logs and saves, and raises `error` in the fifth step."""

    def __init__(self, error):
        self.rows, self.error = [], error

    def on_step_end(self, args, state, control, model, **_):
        self.rows.append(state.global_step)
        print("a step")
        control.should_save = True
        model.config.save_pretrained(args.output_dir)
        if self.error and state.global_step == 5:
            raise self.error

    def on_save(self, *_, **__):
        Path("saved").touch()


@pytest.mark.parametrize("error", [None, OSError, KeyboardInterrupt])
def test_the_callers_objects_are_untouched_and_nothing_is_written(error, capsys):
    parts = {"model": model("classes").eval(), "callbacks": [records := Records(error)]}
    arguments = {"save_strategy": "steps", "save_steps": 2, "report_to": "tensorboard"}
    given = trainer(neftune_noise_alpha=5, parts=parts, logging_steps=1, **arguments)
    weights, attributes = copy.deepcopy(given.model.state_dict()), dict(vars(given))
    arguments, generators = given.args.to_dict(), (torch.get_rng_state(), random.getstate())
    callbacks = list(given.callback_handler.callbacks)
    with pytest.raises(error) if error else nullcontext():
        search(given, **ONE_BRANCH, epochs=1, output="run")
    assert tiny.same_weights(given.model.state_dict(), weights)
    assert (vars(given), given.args.to_dict()) == (attributes, arguments)
    assert not (given.model.training or given.state.global_step or records.rows)
    assert given.callback_handler.callbacks == callbacks
    assert all(parameter.grad is None for parameter in given.model.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert {path.name for path in Path().iterdir()} == {"run", "trainer"}
    assert not any(Path("trainer").iterdir()) and not capsys.readouterr().out


@pytest.mark.slow
def test_a_resume_inside_a_group_ends_the_same(searched, monkeypatch):
    monkeypatch.setattr(Crash, "at", 12)
    with pytest.raises(OSError, match="power"):
        forking_search(output="run", checkpoint_every=1e-9)
    monkeypatch.setattr(Crash, "at", None)
    tiny.assert_same_run(forking_search(output="run"), searched)


@pytest.mark.slow
def test_workers_train_the_same(searched):
    with workers_from():
        tiny.assert_same_run(forking_search(workers=2), searched)


@pytest.mark.slow
def test_a_replay_gives_the_same_weights(searched):
    replayed = lrsearch.replay(searched, quiet=True)
    assert tiny.same_weights(replayed.state_dict("latest"), searched.state_dict("latest"))
    on_all = lrsearch.replay(searched, all_data=True, quiet=True)
    assert on_all.schedule.steps == 2 * 9  # 36 rows in batches of 4


@pytest.mark.slow
def test_the_training_data_can_be_scored(searched):
    judge = noisy_trainer()
    judge.model.load_state_dict(searched.state_dict())
    wanted = judge.evaluate(judge.train_dataset)
    scores = lrsearch.test(searched, split="train")
    assert list(scores.values()) == pytest.approx([wanted["eval_loss"], wanted["eval_accuracy"]])


@pytest.mark.parametrize(
    "arguments", [{"num_train_epochs": 2}, pytest.param({"max_steps": 4}, marks=pytest.mark.slow)]
)
def test_the_found_schedule_goes_back_into_the_trainer(arguments):
    given = trainer("causal", gradient_accumulation_steps=3, **arguments)
    result = search(given, strategy="greedy", gammas=[2])
    given.create_optimizer()
    given.lr_scheduler = result.schedule.scheduler(given.optimizer, accumulate=3)
    given.train()
    trainers.assert_same_weights(result.state_dict("latest"), given.model.state_dict(), 1e-6)


@pytest.mark.slow
def test_each_seed_of_verify_has_another_order():
    (given := trainer()).create_optimizer()
    given.lr_scheduler = hf.get_linear_schedule_with_warmup(given.optimizer, 2, 7)
    verification = lrsearch.verify(
        search(given, strategy="greedy", gammas=[2]), seeds=2, quiet=True
    )
    first, second = verification.pairs
    assert first.original["train_loss"] != second.original["train_loss"]


@pytest.mark.slow
def test_a_study_names_a_function_and_leaves_the_rest_to_a_budget():
    Path("study.yaml").write_text(
        f"task: {__name__}:make_task\nsearch: {{budget: 4 epochs}}\n", "utf-8"
    )
    assert tiny.command("run", "study.yaml").code == 0
    result = lrsearch.load("runs/study", trust=True)
    assert result.summary["cost_epochs"] <= 4
    assert {"lr.head", "weight_decay", "valid_accuracy"} <= set(result.history)
    assert isinstance(result.model, hf.BertForSequenceClassification)


def lora(kind, width=16):
    tasks = {"classes": "SEQ_CLS", "causal": "CAUSAL_LM"}
    return peft.get_peft_model(
        model(kind, width=width), peft.LoraConfig(r=2, task_type=tasks[kind])
    )


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.parametrize("kind", ["classes", pytest.param("causal", marks=pytest.mark.slow)])
def test_lora_follows_the_trainer_and_its_adapter_loads(kind):
    arguments = {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}
    result = assert_follows(trainer(kind, parts={"model": lora(kind)}, **arguments))
    result.model.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(model(kind), "adapter", is_trainable=True)
    judged = trainer(kind, parts={"model": loaded}, **arguments).evaluate()
    trainers.assert_same_scores(result.summary["best_scores"], judged)


@pytest.mark.slow
def test_prompt_tuning_follows_the_trainer():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert_follows(trainer("causal", parts={"model": peft.get_peft_model(model("causal"), config)}))


@pytest.mark.filterwarnings("ignore:.pin_memory")
def test_the_base_is_on_the_device_once_and_in_the_folder_once(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cuda:0")
    monkeypatch.setattr("lrsearch.engine.setup.task_setup.LARGE_BYTES", 0)
    short = [{"input_ids": [2, 3], "labels": [2, 3]}] * 2
    parts = {"model": lora("causal", width=256), "train_dataset": short, "eval_dataset": short}
    base = sum(p.nbytes for p in parts["model"].parameters() if not p.requires_grad)
    with pretend_gpu() as gpu:
        given = trainer("causal", parts=parts, use_cpu=False, optim="adamw_torch", max_steps=2)
        result = search(given, strategy="greedy", gammas=[0.5, 2], output="run")
    assert result.summary["device"] == "cuda:0" and base < gpu.peak < 1.2 * base
    sizes = {path.name: path.stat().st_size / base for path in Path("run").rglob("*.pt")}
    assert [name for name, size in sizes.items() if size > 0.15] == ["initial.pt"]
    assert result.state_dict().keys() == given.model.state_dict().keys()


@pytest.mark.slow
def test_the_search_chooses_an_optimizer_for_a_trainer():
    result = search(trainer(), optimizer="auto", metrics=["accuracy"])
    chosen = result.best_params["optimizer.name"]
    assert type(result.optimizer).__name__.lower() == chosen
    assert result.history["optimizer.name"].nunique() > 1
    judge = trainer(parts={"model": result.model, "compute_metrics": accuracy})
    trainers.assert_same_scores(result.summary["best_scores"], judge.evaluate())


@pytest.mark.slow
def test_variants_of_the_batch_size_replay_in_their_own_steps(monkeypatch):
    # As for large data:
    monkeypatch.setattr("lrsearch.engine.jobs.framework_job._SAMPLE_BATCHES", 2)

    def make(size):
        return lrsearch.from_trainer(trainer(per_device_train_batch_size=size))

    result = lrsearch.search(task=make, space={"task.size": [4, 8]}, epochs=2, quiet=True)
    assert set(result.history["task.size"]) == {4, 8}
    replayed = lrsearch.replay(result, quiet=True)
    assert tiny.same_weights(replayed.state_dict("latest"), result.state_dict("latest"))
