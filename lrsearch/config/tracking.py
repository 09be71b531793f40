"""Where a run reports to, beside its folder."""

from lrsearch.config.base import Settings


class TrackingSettings(Settings):
    storage: str | None = None
    """An Optuna storage URL to mirror the branches to. ${NAME} reads the environment."""
