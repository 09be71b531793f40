"""Fine-tuning pretrained models: `from_trainer` beside a trainer's defaults and a sweep."""
