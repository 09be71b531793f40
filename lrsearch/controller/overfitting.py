"""Telling a model that overfits from one that is still improving."""

import math

from lrsearch.core.records import Scores


def overfits(before: Scores, after: Scores) -> bool:
    """Whether the training loss fell while the validation loss rose. Their units may differ."""
    train, valid = (
        before.get(name, math.nan) - after.get(name, math.nan)
        for name in ("train_loss", "valid_loss")
    )
    return train > 0 > valid
