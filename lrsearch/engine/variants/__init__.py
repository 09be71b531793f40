"""Variants of a task: the searched values that cannot change in mid-run."""

from lrsearch.engine.variants.opening import Survey, distinct_variants, survey
from lrsearch.engine.variants.root_keys import find_root_keys

__all__ = ["Survey", "distinct_variants", "find_root_keys", "survey"]
