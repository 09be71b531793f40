"""What `from_lightning` refuses by name, and what it only leaves out."""

import pytest
import torch
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.strategies import DDPStrategy

import lrsearch
from lrsearch import InputError
from tests.adapters.lightning_modules import Data, Plain, loader, make_trainer, search

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Manual(Plain):
    automatic_optimization = False


class TwoOptimizers(Plain):
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]


class HiddenScheduler(Plain):
    def configure_optimizers(self):
        self.scheduler = torch.optim.lr_scheduler.StepLR(super().configure_optimizers(), 1)
        return self.scheduler.optimizer


class Unvalidated(Plain):
    validation_step = None


class Iterating(Plain):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Prying(Plain):
    def on_train_epoch_end(self):
        if self.current_epoch == 5:
            self.report()

    def report(self):
        print(self.trainer.fit_loop.epoch_loop.batch_progress)


class Accumulating(Plain):
    def on_train_epoch_end(self):
        self.trainer.accumulate_grad_batches += 1


class Curriculum(Plain):
    def on_train_epoch_start(self):
        data = self.trainer.train_dataloader.dataset
        data.difficulty = self.current_epoch


class Swapping(Plain):
    def on_train_end(self):
        self.load_state_dict(self.average)


class Averaging(Plain):
    def configure_callbacks(self):
        return callbacks.StochasticWeightAveraging(0.1)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (Manual, "manual optimization"),
        (TwoOptimizers, "several optimizers"),
        (HiddenScheduler, "scheduler that configure_optimizers does not return"),
        (Unvalidated, "validation_step"),
        (Iterating, "dataloader_iter"),
        (Prying, "self.trainer.fit_loop.epoch_loop: report uses it"),
        (Accumulating, "self.trainer.accumulate_grad_batches"),
        (Curriculum, "on_train_epoch_start: it changes the data"),
        (Swapping, "on_train_end: it changes weights"),
        (Averaging, "StochasticWeightAveraging"),
    ],
)
def test_modules_that_are_refused(kind, named):
    with pytest.raises(InputError, match=named):
        lrsearch.from_lightning(kind(), Data())


def test_all_refusals_of_a_trainer_come_at_once():
    used = [callbacks.GradientAccumulationScheduler({1: 2}), callbacks.BackboneFinetuning()]
    arguments = {"overfit_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    trainer = make_trainer(strategy=DDPStrategy(), callbacks=used, **arguments)
    with pytest.raises(InputError) as caught:
        lrsearch.from_lightning(Plain(), Data(), trainer=trainer)
    for name in ("DDPStrategy", *arguments, *(type(each).__name__ for each in used)):
        assert f"- {name}: " in str(caught.value)


class Freezes(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 5:
            self._freeze(module.body)

    def _freeze(self, part):
        for parameter in part.parameters():
            parameter.requires_grad = False


class Decays(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with torch.no_grad():
            for _, parameter in module.named_parameters():
                parameter *= 0.99


class Clips(Callback):
    def on_after_backward(self, trainer, module):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)


class Delegates(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.anneal()


class Records(Callback):
    def __init__(self):
        self.rows, self.steps = [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps += 1
        module.log("norm", sum(p.grad.norm() for p in module.parameters()))

    def on_validation_end(self, trainer, module):
        row = {name: float(value) for name, value in trainer.callback_metrics.items()}
        row["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        self.rows.append(row)
        torch.save(module.state_dict(), f"{trainer.current_epoch}.pt")


@pytest.mark.parametrize("kind", [Freezes, Decays, Clips, Delegates])
def test_callbacks_that_alter_training_are_refused(kind):
    with pytest.raises(InputError, match=f"{kind.__name__}: this callback may alter training"):
        lrsearch.from_lightning(Plain(), Data(), trainer=make_trainer(callbacks=kind()))


def test_what_only_logs_or_saves_is_listed_once():
    class Saving(Plain):
        def on_train_end(self):
            torch.save(self.state_dict(), "last.pt")

    talks = callbacks.LambdaCallback(on_train_start=lambda trainer, module: print(module.device))
    used = [Records(), Records(), talks, callbacks.LearningRateMonitor()]
    trainer = make_trainer(callbacks=used, enable_progress_bar=True, enable_checkpointing=True)
    [note] = lrsearch.from_lightning(Saving(), Data(), trainer=trainer).notes
    for name in ("on_train_end", "Records", "Lambda", "RateMonitor", "ProgressBar", "Checkpoint"):
        assert note.count(name) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lrsearch.from_lightning(Plain), "LightningModule, not the class Plain"),
        (lambda: lrsearch.from_lightning(Plain(), loader(8, 0)), "not DataLoader.*train_loader="),
        (lambda: lrsearch.from_lightning(Plain(), train_loader=loader(8, 0)), "no val_dataloader"),
        (lambda: search(Plain(), epochs=1, monitor="val_acc"), "did you mean 'valid_acc'"),
    ],
)
def test_a_wrong_call_says_what_to_give(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_validation_that_gives_nothing():
    class Mute(Plain):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    with pytest.raises(InputError, match="nothing to compare branches by"):
        search(Mute(), epochs=1)
