"""The trainers that every method starts from. Each takes 200 steps, at its own default rate."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import sentence_transformers
import transformers
import trl
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks import data

LANGUAGE_MODEL = "distilbert/distilgpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = (0,)
STEPS = 200
SWEEPS = {
    "sft": (1e-4, 3e-4, 1e-3, 3e-3, 1e-2),
    "dpo": (3e-5, 1e-4, 3e-4, 1e-3, 3e-3),
    "embedding": (1e-5, 3e-5, 1e-4, 3e-4),
}
"""The rates that are tried beside each trainer's default."""

Built = tuple[transformers.Trainer, Any]
"""A trainer, and test data for its `evaluate`."""


def _reviews():
    return data.table("reviews").dropna(subset=["Title", "Review Text"])


def _splits(columns: dict[str, list[str]], batch: int, valid: int, test: int) -> list[Dataset]:
    rows, train = Dataset.from_dict(columns), STEPS * batch
    ends = (0, train, train + valid, train + valid + test)
    return [rows.select(range(ends[n], ends[n + 1])) for n in range(3)]


def _arguments(seed: int, folder: Path, batch: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "seed": seed,
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 16,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }


def _with_lora(kind: type, arguments: Any, train: Dataset, valid: Dataset, test: Dataset) -> Built:
    """The test data goes through the trainer's own preparation, as a second evaluation set."""
    transformers.set_seed(arguments.seed)
    trainer = kind(
        LANGUAGE_MODEL,
        args=arguments,
        train_dataset=train,
        eval_dataset={"valid": valid, "test": test},
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )
    trainer.eval_dataset, test = trainer.eval_dataset["valid"], trainer.eval_dataset["test"]
    return trainer, test


def sft(seed: int, folder: Path) -> Built:
    """Write the titles of reviews of clothes."""
    splits = _splits({"text": list(_reviews().Title[:2000])}, batch=4, valid=128, test=512)
    arguments = trl.SFTConfig(**_arguments(seed, folder, 4), max_length=8)
    return _with_lora(trl.SFTTrainer, arguments, *splits)


def dpo(seed: int, folder: Path) -> Built:
    """Prefer the title of a review with five stars to that of one with one or two."""
    reviews = _reviews()
    good, bad = (
        [f" {title}" for title in reviews.Title[rows][:1000]]
        for rows in (reviews.Rating == 5, reviews.Rating <= 2)
    )
    columns = {"prompt": ["Review"] * 1000, "chosen": good, "rejected": bad}
    arguments = trl.DPOConfig(**_arguments(seed, folder, 2), max_length=6)
    return _with_lora(trl.DPOTrainer, arguments, *_splits(columns, batch=2, valid=64, test=256))


def embedding(seed: int, folder: Path) -> Built:
    """Match the title of a review with the start of its text."""
    reviews = _reviews()[:3000]
    columns = {"anchor": list(reviews.Title), "positive": list(reviews["Review Text"])}
    train, valid, test = _splits(columns, batch=8, valid=256, test=1024)
    model = sentence_transformers.SentenceTransformer(ENCODER, device="cpu")
    model.max_seq_length = 16
    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        sentence_transformers.SentenceTransformerTrainingArguments(**_arguments(seed, folder, 8)),
        train_dataset=train,
        eval_dataset=valid,
        loss=MultipleNegativesRankingLoss(model),
    )
    return trainer, test


TASKS: dict[str, Callable[[int, Path], Built]] = {"sft": sft, "dpo": dpo, "embedding": embedding}
