"""A Trainer's training and evaluation rows as one data set, for a replay on all the data."""

from typing import Any

from torch.utils.data import ConcatDataset

from lrsearch.core.errors import InputError
from lrsearch.training.data import length_of


def with_evaluation_rows(trainer: Any) -> Any:
    train, valid = trainer.train_dataset, trainer.eval_dataset
    parts = [train, *(valid.values() if isinstance(valid, dict) else [valid])]
    if isinstance(train, dict) or not all(map(length_of, parts)):
        raise InputError(
            "all_data needs one training set and evaluation sets, all of known length. Join them "
            "yourself, and give replay a task that trains on the result."
        )
    if hasattr(train, "column_names"):  # the Trainer drops unused columns only from this kind
        from datasets import concatenate_datasets

        return concatenate_datasets(parts)
    return ConcatDataset(parts)
