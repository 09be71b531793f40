"""`verify` against the Trainer's own loop."""

import pytest
import torch

import lrsearch
from tests.adapters.trainers import search, trainer


@pytest.mark.slow
@pytest.mark.parametrize("is_given", [False, True], ids=["by name", "as an object"])
def test_the_original_recipe_scores_as_in_train(is_given):
    """An epoch is one step of the optimizer, so the order of the rows does not matter."""
    arguments = {
        "per_device_train_batch_size": 13,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "eval_strategy": "epoch",
    }

    def make():
        made = trainer(**arguments)
        if is_given:
            made.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(
                made.create_optimizer(), 0.02, 5
            )
        return made

    verification = lrsearch.verify(search(make(), strategy="greedy", gammas=[2]), 1, quiet=True)
    (judge := make()).train()
    losses = [entry["eval_loss"] for entry in judge.state.log_history if "eval_loss" in entry]
    assert verification.original == pytest.approx(min(losses), rel=1e-5)
    assert min(losses) < losses[0] and ("OneCycle" if is_given else "cosine") in verification.recipe
