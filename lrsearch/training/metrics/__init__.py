"""Building metrics, and keeping their running values."""

from lrsearch.training.metrics.building import Sample, build_metrics, is_stateful
from lrsearch.training.metrics.meter import Meter, Postprocess, for_metrics

__all__ = ["Meter", "Postprocess", "Sample", "build_metrics", "for_metrics", "is_stateful"]
