"""`verify` against the Trainer's own loop."""

import pytest

import lrsearch
from tests.adapters.trainers import search, trainer


@pytest.mark.slow
def test_the_original_recipe_scores_as_in_train():
    """An epoch is one step of the optimizer, so the order of the rows does not matter."""
    arguments = {
        "per_device_train_batch_size": 13,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "eval_strategy": "epoch",
    }
    verification = lrsearch.verify(search(trainer(**arguments), strategy="greedy"), 1, quiet=True)
    (judge := trainer(**arguments)).train()
    losses = [entry["eval_loss"] for entry in judge.state.log_history if "eval_loss" in entry]
    assert verification.original == pytest.approx(min(losses), rel=1e-5)
    assert min(losses) < losses[0] and "cosine" in verification.recipe
