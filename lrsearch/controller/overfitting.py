"""Telling a model that overfits from one that is still improving."""

import math

from lrsearch.core.records import Scores

GAP_WEIGHT = 0.5
"""A gap between validation and training loss goes on growing. Branches are charged this share of
it, times the share of the run that is left."""


def gap(scores: Scores) -> float:
    """How far the validation loss is above the training loss; 0 if either is unknown."""
    known = {"train_loss", "valid_loss"} <= scores.keys()
    return scores["valid_loss"] - scores["train_loss"] if known else 0.0


def overfits(before: Scores, after: Scores) -> bool:
    """Whether the validation loss fell by less than half as much as the training loss."""
    train, valid = (
        before.get(name, math.nan) - after.get(name, math.nan)
        for name in ("train_loss", "valid_loss")
    )
    return train > 0 and valid < train / 2
