"""`verify` and a replay on all the data, against Lightning's own Trainer."""

import pytest
from lightning.pytorch import Callback
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, DataLoader

import lrsearch
from tests.adapters.lightning_modules import (
    Data,
    Plain,
    Teacher,
    Thawing,
    assert_same,
    loader,
    make_trainer,
    search,
)
from tests.tiny import same_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


class Scheduled(Plain):
    def __init__(self, kind):
        super().__init__(lr=0.02)
        self.kind = kind

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        if self.kind == "one cycle":
            config = {
                "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
                "interval": "step",
            }
        elif self.kind == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            config = {"scheduler": plateau, "monitor": "val_loss"}
        else:
            config = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}
            config |= {"interval": "step", "frequency": 3} if self.kind == "every third" else {}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append(trainer.callback_metrics["val_loss"].item())


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("one cycle", {"accumulate_grad_batches": 2}),
        ("plateau", {}),
        ("each epoch", {"max_steps": 8}),
        ("every third", {"accumulate_grad_batches": 2}),
    ],
)
def test_the_original_recipe_scores_as_in_fit(kind, arguments):
    arguments = arguments | {"limit_train_batches": 3, "num_sanity_val_steps": 0}
    result = search(
        Scheduled(kind), trainer=make_trainer(**arguments), strategy="greedy", gammas=[2]
    )
    [pair] = lrsearch.verify(result, 1, quiet=True).pairs
    trainer = make_trainer(callbacks=[losses := Losses()], **arguments)
    trainer.fit(module := Scheduled(kind), Data())
    trainer.validate(module, Data(), verbose=False)
    assert pair.original["valid_loss"] == pytest.approx(min(losses.seen), rel=1e-5)


def test_an_extended_module_is_set_up_for_the_longer_run():
    longer = lrsearch.extend(
        search(Teacher(), epochs=1, strategy="greedy", gammas=[1]), epochs=2, quiet=True
    )
    assert longer.summary["epochs_run"] == 2  # the first run's table ends after one


@pytest.mark.parametrize(("kind", "arguments"), [(Teacher, {}), (Thawing, {"max_steps": 10})])
def test_a_replay_on_all_the_data_ends_with_the_weights_of_fit_on_it(kind, arguments):
    result = search(kind(), trainer=make_trainer(**arguments), strategy="greedy", gammas=[1])
    final = lrsearch.replay(result, all_data=True, quiet=True)
    both = DataLoader(ConcatDataset([loader(100, 0).dataset, loader(24, 1).dataset]), 16)
    length = dict.fromkeys(arguments, final.schedule.steps)
    make_trainer(limit_val_batches=0, **length).fit(module := kind(), both)
    assert_same(final.model.state_dict(), module.state_dict())


def test_a_replay_on_all_the_data_returns_the_average_that_the_search_chose():
    settings = {"strategy": "greedy", "gammas": [1], "ema": 0.5, "score": "ema"}
    result = search(Plain(lr=1), epochs=2, **settings)
    assert result.summary["best_weights"] == "ema"
    final = lrsearch.replay(result, all_data=True, quiet=True)
    assert not same_weights(final.state_dict(), final.state_dict("latest"))
