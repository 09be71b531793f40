"""Until its callers have moved."""

from lrsearch.zoo.tables.labelled import read_labelled as read_targets  # noqa: F401
