"""Fine-tuning a pretrained encoder: `from_trainer` beside the Trainer's own ways to tune."""
