"""Each method trains the same trainer, which then scores the weights on the test data."""

from pathlib import Path

import transformers

import lrsearch
from benchmarks.finetune.tasks import TASKS
from benchmarks.quality.outcomes import Outcome, Stopwatch


def plain(task: str, seed: int, rate: float | None, folder: Path) -> Outcome:
    """One `train()` and one `evaluate()`, at this rate or else at the trainer's default."""
    trainer, test = TASKS[task](seed, folder)
    trainer.args.learning_rate = rate or trainer.args.learning_rate
    transformers.set_seed(seed)
    watch = Stopwatch()
    trainer.train()
    valid = trainer.evaluate()["eval_loss"]
    times = watch.read()
    chosen = {"lr": trainer.args.learning_rate}
    return Outcome(valid, trainer.evaluate(test)["eval_loss"], 1.0, *times, chosen)


def search(task: str, seed: int, folder: Path) -> Outcome:
    trainer, test = TASKS[task](seed, folder)
    watch = Stopwatch()
    result = lrsearch.search(task=lrsearch.from_trainer(trainer), output=folder / "run", quiet=True)
    times, summary = watch.read(), result.summary
    trainer.model.load_state_dict(result.state_dict())
    losses = summary["best_value"], trainer.evaluate(test)["eval_loss"]
    return Outcome(*losses, summary["cost_epochs"], *times, {"lr": result.best_params["lr"]})
