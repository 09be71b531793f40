"""Building metrics, and keeping their running values."""

from lrsearch.training.metrics.building import MetricInput, build_metrics, is_stateful
from lrsearch.training.metrics.meter import Meter, Postprocess, for_metrics
