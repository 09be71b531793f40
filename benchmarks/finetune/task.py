"""The Trainer that every method starts from: a review's stars from its title."""

import functools
from pathlib import Path

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from benchmarks import data

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"train": 512, "valid": 256, "test": 2048}
SEEDS = (0, 1, 2)
_TOKENS = 10


@functools.cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(ENCODER)


@functools.cache
def splits() -> dict[str, list[dict]]:
    rows = data.table("reviews").dropna(subset="Title")[: sum(SIZES.values())]
    pieces = _tokenizer()(list(rows.Title), truncation=True, max_length=_TOKENS)["input_ids"]
    examples = (
        {"input_ids": ids, "labels": stars - 1}
        for ids, stars in zip(pieces, rows.Rating.tolist(), strict=True)
    )
    return {name: [next(examples) for _ in range(size)] for name, size in SIZES.items()}


def new_model():
    return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=5)


def new_trainer(seed: int, folder: Path) -> Trainer:
    """It trains by the Trainer's defaults: 3 epochs, batches of 8 and a rate of 5e-5."""
    arguments = TrainingArguments(
        folder,
        seed=seed,
        eval_strategy="epoch",
        per_device_eval_batch_size=32,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    return Trainer(
        model_init=new_model,
        args=arguments,
        train_dataset=splits()["train"],
        eval_dataset=splits()["valid"],
        processing_class=_tokenizer(),
    )


def loss_on_test_data(model, folder: Path) -> float:
    """The Trainer scores every method's model."""
    arguments = TrainingArguments(
        folder, per_device_eval_batch_size=64, disable_tqdm=True, use_cpu=True
    )
    judge = Trainer(model, arguments, processing_class=_tokenizer())
    return judge.evaluate(splits()["test"])["eval_loss"]
