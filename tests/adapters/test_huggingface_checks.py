"""What is refused by name, and what becomes a setting."""

from pathlib import Path

import pytest
import torch
import transformers as hf

import lrsearch
from lrsearch.core.errors import InputError
from tests.adapters import trainers
from tests.adapters.trainers import ONE_BRANCH, model, search, trainer


def refused(given):
    with pytest.raises(InputError, match="cannot search this Trainer") as caught:
        lrsearch.from_trainer(given)
    _, *lines, way_out = str(caught.value).splitlines()
    assert "lrsearch tune -- python train.py" in way_out
    return [line.partition(":")[0] for line in lines]


def test_all_that_is_refused_is_named_at_once():
    given = trainer(resume_from_checkpoint="old")
    given.args.deepspeed, given.args.fsdp, given.args.optim = "zero.json", True, "lomo"
    assert refused(given) == ["- deepspeed", "- fsdp", "- resume_from_checkpoint", "- optim=lomo"]
    assert refused(trainer(parts={"eval_dataset": None})) == ["- eval_dataset"]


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


def test_an_optimizer_of_other_parameters_is_refused():
    optimizer = torch.optim.SGD(model("classes").parameters())
    with pytest.raises(InputError, match="belong to neither the model nor"):
        search(trainer(parts={"optimizers": (optimizer, None)}))


def test_a_key_that_a_built_model_no_longer_reads_is_refused():
    space = {"model.config.hidden_dropout_prob": [0.1, 0.5]}
    with pytest.raises(InputError, match="hidden_dropout_prob: makes no difference"):
        search(trainer(max_steps=3), space=space)


def test_early_stopping_ends_the_run_where_it_ends_train():
    def make():
        arguments = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
        parts = {"callbacks": [hf.EarlyStoppingCallback(2, early_stopping_threshold=1)]}
        parts["train_dataset"] = trainers.rows("classes", 4)
        return trainer(parts=parts, num_train_epochs=50, **arguments)

    result = search(make(), **ONE_BRANCH)
    (judge := make()).train()
    assert result.summary["epochs_run"] == judge.state.epoch == 3


def test_a_layer_that_appears_in_mid_run_is_refused_at_the_first_fork():
    class Grows(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.extra = torch.nn.Linear(1, 1)

    with pytest.raises(InputError, match=r"adds or removes 'extra\.weight' in mid-run"):
        search(trainer(parts={"callbacks": [Grows()]}), **trainers.FORKS | {"horizon": 0.3})
