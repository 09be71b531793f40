"""The real Trainer is the judge: one branch ends with its weights, and has its scores."""

from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from torch.nn import functional

import lrsearch
from lrsearch.execution.packing import pack, unpack
from tests.adapters import trainers
from tests.adapters.trainers import FORKS, assert_follows, model, rows, search, trainer

KINDS = ["classes", "tokens", "causal", "seq2seq"]


@pytest.mark.slow
@settings(max_examples=3, phases=[Phase.generate])
@given(
    kind=st.sampled_from(KINDS),
    arguments=st.fixed_dictionaries(
        {
            "gradient_accumulation_steps": st.integers(1, 4),
            "max_steps": st.sampled_from([5, 9]),
            "label_smoothing_factor": st.sampled_from([0, 0.2]),
            "max_grad_norm": st.sampled_from([0, 0.1]),
            "dataloader_drop_last": st.booleans(),
            "seed": st.integers(0, 99),
            "data_seed": st.sampled_from([None, 7]),
            "optim": st.sampled_from(["adamw_torch", "sgd", "adagrad"]),
        }
    ),
)
def test_any_arguments(kind, arguments):
    assert_follows(trainer(kind, **arguments), **FORKS | {"horizon": 0.9})


def test_max_steps_that_end_inside_a_pass_without_padding_and_with_adafactor():
    parts = {"data_collator": hf.DataCollatorWithFlattening()}
    arguments = {"optim": "adafactor", "label_smoothing_factor": 0.1, "max_grad_norm": 0.5}
    given = trainer("causal", parts=parts, max_steps=5, gradient_accumulation_steps=3, **arguments)
    assert "5 steps are no whole number of passes" in lrsearch.from_trainer(given).notes[-1]
    assert_follows(given)


@pytest.mark.slow
@pytest.mark.skipif(hf.__version__ < "5", reason="transformers 4 itself differs here")
def test_streams_that_are_shuffled_for_each_pass():
    train, valid = (datasets.Dataset.from_list(rows("causal", n)) for n in (18, 6))
    parts = {"train_dataset": train.to_iterable_dataset(2).shuffle(seed=0)}
    parts["eval_dataset"] = valid.to_iterable_dataset()
    given = trainer("causal", parts=parts, max_steps=7, gradient_accumulation_steps=2)
    assert_follows(given, **FORKS | {"horizon": 0.6})


def scores(prediction):
    logits, labels = prediction
    return {
        "f1": f1_score(labels, logits.argmax(-1), average="macro"),
        "eval_auc": roc_auc_score(labels == 0, logits[:, 0]),
        "report": "not a number",
    }


@pytest.mark.slow
def test_the_returned_model_has_the_best_scores_and_can_be_saved():
    """The first batch has one class, and so no AUC."""
    valid = sorted(rows("classes", 24, seed=1), key=lambda row: row["labels"])
    parts = {"compute_metrics": scores, "eval_dataset": datasets.Dataset.from_list(valid)}
    parts["train_dataset"] = datasets.Dataset.from_list(rows("classes", 26))
    model("classes", dropout=0.1).save_pretrained("base")
    parts["model"] = hf.AutoModelForSequenceClassification.from_pretrained("base")
    result = search(
        trainer(parts=parts, metric_for_best_model="auc"), strategy="greedy", score="mean"
    )
    assert (result.summary["monitor"], result.summary["direction"]) == ("valid_auc", "max")

    result.model.save_pretrained("tuned")
    parts["model"] = hf.AutoModelForSequenceClassification.from_pretrained("tuned")
    judged = trainer(parts=parts).evaluate()
    assert judged["eval_auc"] == pytest.approx(result.summary["best_value"])
    trainers.assert_same_scores(result.summary["best_scores"], judged)


def token_scores(prediction):
    has_label = prediction.label_ids != -100
    return {
        "f1": f1_score(
            prediction.label_ids[has_label], prediction.predictions[has_label], average="macro"
        ),
        "padding": float(np.mean(prediction.inputs == -100)),
        "worst": float(prediction.losses.max()),
    }


def test_several_evaluation_sets_with_preprocessed_logits():
    parts = {
        "eval_dataset": {"near": rows("tokens", 10, 1), "far": rows("tokens", 7, 2)},
        "compute_metrics": token_scores,
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
    }
    arguments = {"include_for_metrics": ["inputs", "loss"], "metric_for_best_model": "far_loss"}
    summary = assert_follows(trainer("tokens", parts=parts, **arguments)).summary
    assert (summary["monitor"], summary["direction"]) == ("valid_far_loss", "min")


def test_model_init_under_the_seed_and_metrics_that_add_up_batch_by_batch():
    hits = []

    def accuracy(prediction, compute_result):
        hits.extend((prediction.predictions.argmax(-1) == prediction.label_ids).tolist())
        if compute_result:
            result, hits[:] = {"accuracy": float(np.mean(hits))}, []
            return result
        return None

    config = model("classes").config
    parts = {"model_init": lambda: hf.BertForSequenceClassification(config)}
    parts["compute_metrics"] = accuracy
    assert_follows(trainer(parts=parts, batch_eval_metrics=True, seed=3, max_steps=1))


@pytest.mark.slow
def test_generation():
    def generated(prediction):
        return {
            "words": float(prediction.predictions.mean()),
            "width": 1.0 * prediction.predictions.shape[1],
        }

    arguments = {
        "generation_max_length": 5,
        "generation_num_beams": 2,
        "gradient_accumulation_steps": 3,
    }
    parts = {"compute_metrics": generated}
    assert_follows(trainer("seq2seq", parts=parts, predict_with_generate=True, **arguments))


class Distilling(hf.Trainer):
    """Its loss has a teacher, class weights, a counter of its own and the Trainer's step."""

    def __init__(self, **parts):
        super().__init__(**parts)
        self.teacher, self.weights = model("classes", dropout=0.5).eval(), torch.tensor([1, 2, 4.0])
        self.calls = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = self.model(**inputs)
        loss = functional.cross_entropy(outputs.logits, labels, self.weights.to(self.args.device))
        if model.training:
            self.calls += 1
            weight = self.state.global_step / self.state.max_steps + self.calls / 10 + share
            loss = loss + weight * functional.mse_loss(
                outputs.logits, self.teacher(**inputs).logits
            )
            self.log({"weight": weight})
        return (loss, outputs) if return_outputs else loss


@pytest.mark.skipif(hf.__version__ < "5", reason="transformers 4 itself differs here")
def test_a_loss_by_token_with_a_short_last_group_and_a_batch_without_labels():
    valid = rows("tokens", 16, 1)
    for row in valid[6:12]:
        row["labels"] = [-100] * len(row["labels"])

    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits.transpose(1, 2)
        return functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    parts = {"compute_loss_func": loss, "eval_dataset": valid}
    assert_follows(trainer("tokens", parts=parts, gradient_accumulation_steps=4, max_grad_norm=0))


def test_a_given_optimizer_of_the_head_alone_is_clipped_by_all_gradients():
    own = model("classes")
    optimizer = torch.optim.SGD(own.classifier.parameters(), lr=0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    parts = {"model": own, "optimizers": (optimizer, scheduler)}
    assert_follows(trainer(parts=parts, max_grad_norm=0.05))


def test_a_trainer_that_has_run_in_bf16_goes_on_with_its_optimizer():
    given = trainer("tokens", bf16=True, label_smoothing_factor=0.1, max_steps=3)
    given.train()
    given.evaluate()
    sent = unpack(pack(lrsearch.from_trainer(given)))  # as to a worker
    result = lrsearch.search(task=sent, **trainers.ONE_BRANCH)
    hf.set_seed(given.args.seed)
    given.train()
    trainers.assert_same_weights(result.state_dict("latest"), given.model.state_dict())
    trainers.assert_same_scores(result.history.iloc[-1], given.evaluate())
    inputs = torch.tensor([[2, 3, 4]])
    (plain := model("tokens").eval()).load_state_dict(result.model.state_dict())
    assert torch.equal(result.model(inputs).logits, plain(inputs).logits)  # no autocast is left


def test_forks_draw_the_random_numbers_of_an_unbroken_run():
    """Dropout, NEFTune, a masking collator and a sampler all draw from the global generators."""

    def masking(samples):
        batch = hf.DataCollatorWithPadding(trainers.tokenizer())(samples)
        batch["input_ids"] *= torch.rand(batch["input_ids"].shape) > 0.2
        return batch

    class Shuffling(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SubsetRandomSampler(range(26))

        def get_eval_dataloader(self, *_):
            return [
                hf.DataCollatorWithPadding(trainers.tokenizer())([{"input_ids": [2], "labels": 1}])
            ]

    parts = {"model": model("classes", dropout=0.3).eval(), "data_collator": masking}
    arguments = {"neftune_noise_alpha": 5, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    given = trainer(cls=Shuffling, parts=parts, **arguments)
    assert not assert_follows(given, **FORKS).model.get_input_embeddings()._forward_hooks


share = 0.0


class Meddling(hf.TrainerCallback):
    """It freezes a layer, lowers the rate, keeps an average and sets a global of the loss.

    It also draws from a generator of its own, and counts in an object that it makes in mid-run.
    """

    def __init__(self):
        self.random, self.late = np.random.default_rng(0), None

    def on_train_begin(self, args, state, control, model, **_):
        self.average = torch.nn.Linear(16, 3).requires_grad_(False)

    def on_epoch_begin(self, args, state, control, model, **_):
        model.bert.embeddings.requires_grad_(state.epoch >= 1)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        global share
        self.late = self.late or SimpleNamespace(steps=0)
        self.late.steps += 1
        share += self.random.random() / self.late.steps
        optimizer.param_groups[0]["lr"] *= 0.5
        self.average.weight.lerp_(model.classifier.weight.detach(), 0.5)

    def on_train_end(self, args, state, control, model, **_):
        model.classifier.weight.data.copy_(self.average.weight)


def test_a_subclass_and_a_callback_that_alter_training_do_so_in_each_branch(monkeypatch):
    monkeypatch.setitem(globals(), "share", 0.0)
    arguments = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
    given = trainer(cls=Distilling, parts={"callbacks": [Meddling()]}, **arguments)
    assert assert_follows(given, **FORKS).summary["epochs_run"] == 2


def test_a_searched_rate_decay_and_accumulation_give_the_bits_of_a_trainer_with_them():
    space = {"weight_decay": [0.3], "accumulate": [3]}
    result = search(trainer("causal", weight_decay=0), strategy="greedy", gammas=[2], space=space)
    judge = trainer("causal", learning_rate=0.02, weight_decay=0.3, gradient_accumulation_steps=3)
    judge.train()
    trainers.assert_same_weights(result.state_dict("latest"), judge.model.state_dict())
