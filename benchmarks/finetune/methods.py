"""Each method tunes the same Trainer. Cost is in training samples, over those of a default run."""

import copy
import math
from pathlib import Path

import optuna
from transformers import Trainer, TrainerCallback

import lrsearch
from benchmarks.finetune.task import SIZES, loss_on_test_data, new_model
from benchmarks.quality.outcomes import Outcome, Stopwatch

_DEFAULT_EPOCHS = 3
_TRIALS = 8


class BestWeights(TrainerCallback):
    """Keeps the best validated weights of any epoch and trial, as lrsearch does, at no cost."""

    def __init__(self) -> None:
        self.loss, self.steps, self.epochs = math.inf, 0, 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def on_evaluate(self, args, state, control, metrics, model, **_):
        self.epochs += 1
        if metrics["eval_loss"] < self.loss:
            self.loss, self.weights = metrics["eval_loss"], copy.deepcopy(model.state_dict())
            self.chosen = {
                "lr": args.learning_rate,
                "batch": args.per_device_train_batch_size,
                "best_epoch": state.epoch,
            }


def _peer(trainer: Trainer, folder: Path, train) -> Outcome:
    trainer.add_callback(best := BestWeights())
    watch = Stopwatch()
    train()
    times = watch.read()
    (model := new_model()).load_state_dict(best.weights)
    losses = best.loss, loss_on_test_data(model, folder)
    chosen = best.chosen | {"steps": best.steps}
    return Outcome(*losses, best.epochs / _DEFAULT_EPOCHS, *times, chosen)


def defaults(trainer: Trainer, folder: Path) -> Outcome:
    return _peer(trainer, folder, trainer.train)


def optuna_trials(trainer: Trainer, folder: Path) -> Outcome:
    """The Trainer's default space, with Optuna's default sampler and pruner."""
    sampler = optuna.samplers.TPESampler(seed=trainer.args.seed)
    return _peer(
        trainer,
        folder,
        lambda: trainer.hyperparameter_search(n_trials=_TRIALS, backend="optuna", sampler=sampler),
    )


def search(trainer: Trainer, folder: Path) -> Outcome:
    watch = Stopwatch()
    result = lrsearch.search(task=lrsearch.from_trainer(trainer), output=folder / "run", quiet=True)
    times, summary = watch.read(), result.summary
    losses = summary["best_value"], loss_on_test_data(result.model, folder)
    steps = summary["cost_epochs"] * SIZES["train"] / trainer.args.per_device_train_batch_size
    chosen = {"lr": result.schedule[-1]["lr"], "best_epoch": summary["best_epoch"], "steps": steps}
    return Outcome(*losses, summary["cost_epochs"] / _DEFAULT_EPOCHS, *times, chosen)


METHODS = {"defaults": defaults, "optuna": optuna_trials, "lrsearch": search}
