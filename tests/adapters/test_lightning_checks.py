"""What `from_lightning` refuses by name."""

import pytest
import torch
from lightning.pytorch import callbacks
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


class Unvalidated(Plain):
    validation_step = None


@pytest.mark.parametrize(
    ("kind", "named"),
    [(Manual, "manual optimization"), (Unvalidated, "validation_step")],
)
def test_modules_that_are_refused(kind, named):
    with pytest.raises(InputError, match=named):
        lrsearch.from_lightning(kind(), Data())


def test_a_module_that_cannot_fit_gets_lightnings_own_error():
    with pytest.raises(RuntimeError, match="multiple optimizers"):
        lrsearch.from_lightning(TwoOptimizers(), Data())


def test_all_refusals_of_a_trainer_come_at_once():
    arguments = {"overfit_batches": 2, "reload_dataloaders_every_n_epochs": 2}
    finder = callbacks.LearningRateFinder()
    trainer = make_trainer(strategy=DDPStrategy(), callbacks=finder, **arguments)
    with pytest.raises(InputError) as caught:
        lrsearch.from_lightning(Plain(), Data(), trainer=trainer)
    for name in ("DDPStrategy", "LearningRateFinder", *arguments):
        assert f"- {name}: " in str(caught.value)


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
