"""A LightningModule as a task. The Trainer's own `fit` runs each branch."""

from lrsearch.adapters.lightning.conversion import from_lightning
