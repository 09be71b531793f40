"""One training step: from a batch to a loss, and from losses to an update."""

from lrsearch.training.step.forward import ROWS, Forward
from lrsearch.training.step.inputs import TARGETS
