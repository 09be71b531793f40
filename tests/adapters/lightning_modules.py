"""Tiny LightningModules, each with one habit of real ones, and Lightning itself as their judge."""

import copy
import logging

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lrsearch

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

FIXED = {"strategy": "fixed", "envelope": "constant"}
FORKS = {"strategy": "greedy", "envelope": "constant", "score": "raw", "horizon": 1.4}
FORKS |= {"gammas": [1], "space": {"twin": {"choices": [0, 1], "apply": lambda state, _: None}}}
"""Two branches that train alike, so that each is taken out of the loop and loaded again."""
SILENT = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def loader(count, seed, size=16):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, (x[:, 0] + x[:, 1] * x[:, 2] > 0).long()), batch_size=size)


def make_trainer(package=pl, **arguments):
    arguments = {"max_epochs": None if "max_steps" in arguments else 3} | arguments
    return package.Trainer(**dict.fromkeys(SILENT, False) | {"accelerator": "cpu"} | arguments)


def search(module, data=None, trainer=None, **settings):
    task = lrsearch.from_lightning(module, data or Data(), trainer=trainer)
    return lrsearch.search(task=task, quiet=True, **settings)


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def assert_scores_are_lightnings(result, names, data=None, **arguments):
    """`names` gives our column for each name that the module logs."""
    [theirs, *others] = make_trainer(**arguments).validate(
        result.model, data or Data(), verbose=False
    )
    for other in others:
        theirs |= other
    history, summary = result.history, result.summary
    [(_, best), *_] = history[history[summary["monitor"]] == summary["best_value"]].iterrows()
    assert {name: best[column] for name, column in names.items()} == pytest.approx(
        {name: theirs[name] for name in names}, rel=1e-5
    )


class Data(pl.LightningDataModule):
    """Seven training batches and two for validation. The last of each is short."""

    def setup(self, stage):
        self.parts = {"train": loader(100, 0), "valid": loader(24, 1)}
        if stage == "test":
            self.parts["test"] = loader(24, 2)

    def train_dataloader(self):
        return self.parts["train"]

    def val_dataloader(self):
        return self.parts["valid"]

    def test_dataloader(self):
        return self.parts["test"]


class Steps:
    """The plain module, apart from its base class."""

    def __init__(self, lr=0.05, width=8):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh())
            self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))
        self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


class Plain(Steps, pl.LightningModule):
    pass


class Teacher(Plain):
    """Makes a layer and a table when training starts, for which it needs the run's length."""

    def on_fit_start(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def on_train_start(self):
        steps = self.trainer.estimated_stepping_batches
        self.momenta = torch.linspace(0.5, 0.9, steps + 1, device=self.device)

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        distance = functional.mse_loss(self.head(features), self.teacher(features))
        return {"loss": self.loss(batch) + distance, "distance": distance.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["distance"] >= 0
        for own, students in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
            own.data.lerp_(students.data, 1 - self.momenta[self.global_step])


class Counting(Plain):
    """Its loss depends on each counter, on a plain attribute and on a changing hyperparameter."""

    def __init__(self):
        super().__init__()
        self.seen, self.hparams.scale = 0, 1.0

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[1])
        progress = self.current_epoch / abs(self.trainer.max_epochs) + self.global_step / 50
        weight = 1 + progress + batch_idx / 10 + self.seen / 1000 + self.trainer.is_last_batch
        self.log("train_loss", loss := self.loss(batch), on_epoch=True)
        return loss * weight * self.hparams.scale

    def on_train_epoch_end(self):
        self.hparams.scale = float(self.trainer.callback_metrics["train_loss_epoch"])


class Thawing(Plain):
    """What it does at the start of an epoch cannot be done twice."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.scales = [1, 2, 3]

    def on_train_epoch_start(self):
        scale = self.scales.pop()
        self.forward = lambda x: Plain.forward(self, x) * scale
        if self.current_epoch == 0:
            self.eval()
        if self.current_epoch == 1:
            self.unfreeze()
            self.optimizers().add_param_group({"params": self.body.parameters(), "lr": 0.01})

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), self.hparams.lr, momentum=0.9)


class WarmingUp(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        for group in optimizer.param_groups:
            group["lr"] = self.hparams.lr * min(1, (self.trainer.global_step + 1) / 10)
        optimizer.step(closure=optimizer_closure)


class EditingGradients(Plain):
    def backward(self, loss):
        (2 * loss).backward()

    def on_after_backward(self):
        self.head.bias.grad.zero_()

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.head.weight.grad.mul_(3).norm())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if self.current_epoch:
            self.clip_gradients(optimizer, gradient_clip_val=0.05, gradient_clip_algorithm="value")

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 2:
            optimizer.zero_grad()


class Skipping(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 4) else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 0 else self.loss(batch)


class Listening(Plain):
    """Its validation steers its training."""

    def __init__(self):
        super().__init__()
        self.losses, self.weight = [], 1.0

    def training_step(self, batch):
        return self.weight * self.loss(batch)

    def validation_step(self, batch):
        self.losses.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("val_loss", mean := torch.stack(self.losses).mean())
        self.losses.clear()
        if not self.trainer.sanity_checking:
            self.weight *= 1.5 * float(mean)


class Cooling(Plain):
    """What it changes at the end of an epoch changes its scores too."""

    def __init__(self):
        super().__init__()
        self.temperature, self.outputs = 2.0, []

    def forward(self, x):
        return super().forward(x) / self.temperature

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append(outputs["loss"])

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking and self.trainer.state.fn == "fit":
            assert self.trainer.callback_metrics["train_loss"] > 0

    def on_train_epoch_end(self):
        self.temperature *= 0.8
        self.head.weight.data.mul_(0.9)
        self.log("mean", torch.stack(self.outputs).mean())
        self.outputs.clear()


class Searching(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class Late(Plain):
    """Has its own data, and makes its last layer in `setup`."""

    def setup(self, stage):
        self.data = loader(100, 3).dataset

    def configure_model(self):
        if not hasattr(self, "extra"):
            self.extra = nn.Linear(2, 2)

    def forward(self, x):
        return self.extra(super().forward(x))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1), batch[1]

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=16)

    def val_dataloader(self):
        return loader(40, 1)


class Measuring(Plain):
    """Logs in each way that Lightning has."""

    def __init__(self):
        super().__init__()
        kinds = {"f1": torchmetrics.F1Score, "precision": torchmetrics.Precision}
        kinds |= {"auroc": torchmetrics.AUROC, "ap": torchmetrics.AveragePrecision}
        metrics = {name: kind("multiclass", num_classes=2) for name, kind in kinds.items()}
        self.metrics = torchmetrics.MetricCollection(metrics, prefix="val_")
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.recall = torchmetrics.Recall("multiclass", num_classes=2, average="macro")

    def training_step(self, batch, batch_idx):
        self.train_accuracy(scores := self(batch[0]), batch[1])
        self.log("train/acc", self.train_accuracy, on_step=False, on_epoch=True)
        self.logger.experiment.add_scalar("rate", self.optimizers().param_groups[0]["lr"])
        return functional.cross_entropy(scores, batch[1])

    def on_train_epoch_end(self):
        self.log("train_size", self.head.weight.norm())

    def validation_step(self, batch, batch_idx):
        scores, loss = self(batch[0]), self.loss(batch)
        self.metrics.update(scores, batch[1])
        self.recall.update(scores, batch[1])
        self.log_dict(self.metrics)
        self.log("Loss/val", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("val_even", loss, batch_size=1)
        self.log("val_worst", loss, reduce_fx="max")
        self.log("val_rows", float(len(scores)), reduce_fx=torch.sum)

    def on_validation_epoch_end(self):
        self.log("recall", self.recall.compute())
        self.recall.reset()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", 2 * self.loss(batch))
