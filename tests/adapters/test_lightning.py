"""`from_lightning` against Lightning's own Trainer."""

import copy
import pickle
import signal
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import lr_scheduler

import lrsearch
from lrsearch.execution.packing import pack, unpack
from tests.adapters import lightning_modules as modules
from tests.adapters.lightning_modules import (
    FIXED,
    FORKS,
    Data,
    Plain,
    assert_same,
    assert_scores_are_lightnings,
    loader,
    make_trainer,
    search,
)
from tests.devices.pretend import pretend_gpu
from tests.execution.stage import workers_from
from tests.tiny import assert_same_run, same_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BY_VALUE = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Plain, {"max_epochs": 2, "precision": "bf16-mixed", "gradient_clip_val": 0.1}),
        (
            Plain,
            {"precision": "64-true", "limit_train_batches": 0.5, "limit_val_batches": 1} | BY_VALUE,
        ),
        (modules.Counting, {"max_steps": 5, "max_epochs": 9}),
        (modules.EditingGradients, {"max_epochs": 2}),
        (modules.Skipping, {"max_epochs": 2, "accumulate_grad_batches": 3}),
        (modules.Listening, {"check_val_every_n_epoch": 2, "limit_train_batches": 2}),
        (modules.Searching, {"max_steps": 3}),
    ],
    ids=lambda each: getattr(each, "__name__", None) or "-".join(each),
)
def test_one_branch_ends_with_the_weights_of_fit(kind, arguments):
    result = search(kind(), trainer=make_trainer(**arguments), **FIXED)
    make_trainer(**arguments).fit(module := kind(), Data())
    assert_same(result.state_dict("latest"), module.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (modules.Counting, {"max_steps": 10, "accumulate_grad_batches": 2}),
        (modules.Teacher, {"max_epochs": 2, "accumulate_grad_batches": 2}),
        (modules.Cooling, {"max_epochs": 2}),
        slow(modules.Thawing, {}),
        slow(modules.Listening, {"max_epochs": 2}),
    ],
)
def test_forks_carry_the_modules_state(kind, arguments):
    result = search(kind(), trainer=make_trainer(**arguments), **FORKS)
    assert len(result.branches) > len(result.rounds) > 1
    make_trainer(**arguments).fit(module := kind(), Data())
    assert_same(result.state_dict("latest"), module.state_dict())
    if kind is modules.Cooling:  # the returned model is the one that was scored
        assert_scores_are_lightnings(result, {"val_loss": "valid_loss"})
        assert result.model.outputs == []


@pytest.mark.slow
def test_an_epoch_that_ends_within_a_probe_is_validated_for_the_modules_hooks():
    class Reading(Plain):
        def on_train_epoch_end(self):
            self.log("seen", self.trainer.callback_metrics["val_loss"])

    trainer = make_trainer(max_epochs=24, limit_train_batches=1, limit_val_batches=1)
    history = search(Reading(), trainer=trainer, budget=2).history
    assert history[history.phase == "probe"].epoch.max() > 1
    raw = history[history.weights == "raw"]
    assert len(raw) and raw.train_seen.equals(raw.valid_loss)


def test_a_module_with_its_own_data_and_late_layers():
    torch.manual_seed(0)
    task = lrsearch.from_lightning(modules.Late())
    result = lrsearch.search(task=task, epochs=1, quiet=True, **FIXED)
    make_trainer(max_epochs=1).fit(module := modules.Late())
    assert_same(result.state_dict("latest"), module.state_dict())


def test_the_other_package_and_plain_loaders():
    class Old(modules.Steps, pytorch_lightning.LightningModule):
        pass

    train, valid, trainer = loader(24, 0), loader(8, 1), make_trainer(pytorch_lightning)
    task = lrsearch.from_lightning(Old(), train_loader=train, valid_loader=valid, trainer=trainer)
    result = lrsearch.search(task=task, quiet=True, **FIXED)
    trainer.fit(module := Old(), train, valid)
    assert_same(result.state_dict("latest"), module.state_dict())


@pytest.mark.parametrize("mode", [None, slow("min_size")])
def test_several_loaders(mode):
    class Several(Plain):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["long"]) + self.loss(batch["short"])

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", self.loss(batch) + batch_idx)

    class Both(Data):
        def train_dataloader(self):
            both = {"long": loader(100, 0), "short": loader(40, 4)}
            return CombinedLoader(both, mode) if mode else both

        def val_dataloader(self):
            return [loader(40, 1), loader(24, 2)]

    result = search(Several(), Both(), epochs=2, **FIXED)
    make_trainer(max_epochs=2).fit(module := Several(), Both())
    assert_same(result.state_dict("latest"), module.state_dict())
    names = {"val_loss/dataloader_idx_1": "valid_loss_dataloader_idx_1"}
    assert_scores_are_lightnings(
        result, names | {"val_loss/dataloader_idx_0": "valid_loss"}, Both()
    )


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A whole search of a module that has been fitted, and so still holds a Trainer."""
    folder, module, data = tmp_path_factory.mktemp("searched"), modules.Measuring(), Data()
    logger = CSVLogger(folder)
    logger.experiment.add_scalar = lambda *_: None
    make_trainer(max_steps=1, logger=logger).fit(module, data)
    before = copy.deepcopy(module.state_dict()), dict(vars(module)), dict(data.parts)
    result = search(
        module, data, epochs=2, strategy="greedy", gammas=[2], score="mean", output=folder / "run"
    )
    return result, module, data, before, logger


def test_validate_and_test_give_our_scores(searched):
    result = searched[0]
    names = {f"val_{n}": f"valid_{n}" for n in ("f1", "precision", "auroc", "ap", "even", "worst")}
    names |= {"Loss/val_epoch": "valid_loss", "val_rows": "valid_rows", "recall": "valid_recall"}
    assert_scores_are_lightnings(result, names)
    [theirs] = make_trainer().test(result.model, Data(), verbose=False)
    assert result.summary["test"] == pytest.approx(theirs)


def test_training_logs_are_columns(searched):
    logger = searched[-1]
    row = search(modules.Measuring(), epochs=2, **FIXED).history.iloc[-1]
    (trainer := make_trainer(max_epochs=2, logger=logger)).fit(modules.Measuring(), Data())
    theirs = [float(trainer.callback_metrics[name]) for name in ("train/acc", "train_size")]
    assert [row.train_acc, row.train_size] == pytest.approx(theirs)


def test_the_callers_objects_are_untouched(searched):
    _, module, data, (weights, attributes, parts), _ = searched
    assert same_weights(module.state_dict(), weights)
    assert all(value is attributes[name] for name, value in vars(module).items())
    assert data.parts == parts and data.trainer is module.trainer


def test_the_returned_model_goes_back_into_lightning(searched):
    result = lrsearch.load(searched[0].folder, task=lrsearch.from_lightning(searched[1], Data()))
    model = result.model
    assert type(model) is modules.Measuring and b"lrsearch" not in pickle.dumps(vars(model))
    assert vars(model).keys() == vars(searched[1]).keys()
    (trainer := make_trainer()).validate(model, Data(), verbose=False)
    trainer.save_checkpoint("best.ckpt")
    loaded = modules.Measuring.load_from_checkpoint("best.ckpt")
    assert same_weights(loaded.state_dict(), result.state_dict())
    make_trainer(max_steps=1, logger=searched[-1]).fit(model.train(), Data())
    assert not same_weights(model.state_dict(), result.state_dict())


@pytest.mark.parametrize(
    ("logs", "returns", "monitor"),
    [(None, "loss", "valid_loss"), ("acc", "acc", "valid_acc")],
)
def test_a_module_that_logs_no_loss(logs, returns, monitor):
    class Quiet(Plain):
        def validation_step(self, batch, batch_idx):
            right = (self(batch[0]).argmax(1) == batch[1]).float().mean()
            values = {"loss": self.loss(batch), "acc": right, "mse": 1 - right}
            self.log_dict({f"val_{logs}": values[logs]} if logs else {})
            return values.get(returns)

    result = search(
        Quiet(), epochs=2, steps_per_epoch=2, direction="max" if logs else None, **FIXED
    )
    best = result.history[monitor].max() if logs == "acc" else result.history[monitor].min()
    assert (result.summary["monitor"], result.summary["best_value"]) == (monitor, best)


def test_the_trainers_monitor_applies_and_nothing_is_logged_or_saved(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is put back
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    seed_everything(7)
    used = [
        callbacks.EarlyStopping("val_loss"),
        callbacks.ModelCheckpoint(monitor="val/acc", mode="max"),
    ]
    trainer = make_trainer(
        callbacks=used, enable_checkpointing=True, logger=CSVLogger("logs"), limit_train_batches=2
    )
    task = lrsearch.from_lightning(Plain(), Data(), trainer=trainer)
    result = lrsearch.search(task=task, quiet=True, **FIXED)
    assert result.summary["best_value"] == result.history.valid_acc.max()
    assert task.settings["seed"] == 7 and not Path("logs").exists()
    assert not list(Path().rglob("*.ckpt")) and trainer.checkpoint_callback is used[1]
    assert (trainer.global_step, used[0].wait_count, trainer.lightning_module) == (0, 0, None)


FORMS = {
    "pair": lambda o, s: ([o], [s]),
    "step": lambda o, s: {"optimizer": o, "lr_scheduler": {"scheduler": s, "interval": "step"}},
}


class Scheduled(Plain):
    form = "step"

    def training_step(self, batch, batch_idx):
        self.log("rate", self.lr_schedulers().get_last_lr()[0])
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        return FORMS[self.form](optimizer, lr_scheduler.OneCycleLR(optimizer, 0.05, steps))


@pytest.mark.parametrize("form", ["pair", "step"])
def test_a_scheduler_is_set_aside(form):
    (module := Scheduled()).form = form
    task = lrsearch.from_lightning(module, Data())
    assert "OneCycleLR" in task.notes[0]
    assert task.optimizer.state_dict() == Plain().configure_optimizers().state_dict()


def test_the_search_scales_a_modules_own_warm_up():
    result = search(modules.WarmingUp(), epochs=3, strategy="greedy", gammas=[0.5])
    assert result.history.lr.nunique() == 3

    class Following(Plain):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            share = min(1, (self.global_step + 1) / 10)
            optimizer.param_groups[0]["lr"] = share * result.schedule.lr_at(self.global_step)
            optimizer.step(closure=optimizer_closure)

    make_trainer().fit(module := Following(), Data())
    assert_same(result.state_dict("latest"), module.state_dict())


@pytest.mark.parametrize(("least", "epochs"), [slow(None, 3), (4, 4)])
def test_early_stopping_waits_for_min_epochs(least, epochs):
    stopping = callbacks.EarlyStopping("val_loss", 1.0, 2)
    trainer = make_trainer(
        max_epochs=20, min_epochs=least, callbacks=stopping, limit_train_batches=1
    )
    result = search(Plain(), trainer=trainer, **FIXED)
    trainer.fit(Plain(), Data())
    assert result.summary["epochs_run"] == trainer.current_epoch == epochs


class Thaws(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class HeadFirst(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), self.hparams.lr, momentum=0.9)


CALLBACKS = {
    "prunes": lambda: callbacks.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2
    ),
    "thaws": Thaws,
    "averages": lambda: callbacks.StochasticWeightAveraging(
        0.02, 2, annealing_epochs=2, device=None
    ),
    "accumulates": lambda: callbacks.GradientAccumulationScheduler({1: 3}),
}


@pytest.mark.parametrize("name", ["prunes", *map(slow, ["thaws", "averages", "accumulates"])])
def test_a_callback_alters_each_branch_as_it_alters_fit(name):
    kind = HeadFirst if name == "thaws" else Plain
    ours, theirs = (make_trainer(callbacks=CALLBACKS[name](), limit_train_batches=4) for _ in "ab")
    result = search(kind(), trainer=ours, **FORKS)
    theirs.fit(module := kind(), Data())
    assert_same(result.state_dict("latest"), module.state_dict())
    assert_scores_are_lightnings(result, {"val_loss": "valid_loss"})


def test_the_weights_that_a_callback_validates_are_the_ones_that_are_kept():
    trainer = make_trainer(
        max_epochs=2, callbacks=callbacks.WeightAveraging(), limit_train_batches=3
    )
    result = search(Plain(), trainer=trainer, keep_epochs=[1], **FIXED)
    result.model.load_state_dict(result.state_dict("epoch-1"))
    [theirs] = make_trainer().validate(result.model, Data(), verbose=False)
    assert theirs["val_loss"] == pytest.approx(result.history.query("epoch == 1").valid_loss.item())


def test_hooks_see_the_devices_that_lightning_gives_them():
    seen = {}

    class Looking(Plain):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen["before"] = batch[0].device.type
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen["after"] = batch[0].device.type
            return batch

    with pretend_gpu():
        search(module := Looking(), epochs=1, steps_per_epoch=1, **FIXED)
        assert module.head.weight.is_cpu
    assert seen == {"before": "cpu", "after": "cuda"}


def test_ctrl_c_inside_fit_interrupts_the_run_and_restores_the_module():
    class Interrupted(Plain):
        def on_train_epoch_end(self):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(lrsearch.Interrupted):
        search(module := Interrupted(), epochs=2, **FIXED)
    assert same_weights(module.state_dict(), Plain().state_dict())
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_a_studys_function_resumes_and_replays():
    Path("train.py").write_text(
        "import lrsearch\nfrom tests.adapters.lightning_modules import *\n"
        "def make(): return lrsearch.from_lightning(Counting(), Data(), trainer=make_trainer())"
    )
    study = {
        "task": "train.py:make",
        "checkpoint_every": 0,
        "epochs": 2,
        "search": {"strategy": "greedy", "gammas": [0.5, 2]},
    }
    whole = lrsearch.run(study, output="whole", quiet=True)
    for _ in range(2):
        part = lrsearch.run(study, output="parts", quiet=True, max_time=0.01)
    assert part.summary["status"] != "finished"
    assert_same_run(lrsearch.run(study, output="parts", quiet=True), whole)
    assert_same(lrsearch.replay(whole, quiet=True).state_dict("latest"), whole.state_dict("latest"))


@pytest.mark.slow
def test_a_budget_and_automatic_choices():
    result = search(Scheduled(), budget="4 epochs")
    assert_scores_are_lightnings(result, {"val_loss": "valid_loss", "val/acc": "valid_acc"})


def test_a_fitted_module_and_its_trainer_can_be_sent_to_a_worker():
    (trainer := make_trainer(max_epochs=1)).fit(module := Plain(), data := Data())
    sent = unpack(pack(lrsearch.from_lightning(module, data, trainer=trainer)))
    result = lrsearch.search(task=sent, quiet=True, **FIXED)
    make_trainer(max_epochs=1).fit(module, Data())
    assert_same(result.state_dict("latest"), module.state_dict())


@pytest.mark.slow
def test_workers_give_the_same_run():
    settings = {"epochs": 2, "strategy": "greedy", "gammas": [0.5, 2], "threads": 1}
    with workers_from():
        alone, shared = (search(modules.Teacher(), workers=n, **settings) for n in (None, 2))
    assert_same_run(alone, shared)
