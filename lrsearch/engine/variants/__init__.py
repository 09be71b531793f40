"""Variants of a task: the searched values that cannot change in mid-run."""

from lrsearch.engine.variants.keys import why_not_in_mid_run
from lrsearch.engine.variants.root_keys import find_root_keys, variants_of
from lrsearch.engine.variants.variant_trials import Survey, survey_variants

__all__ = ["Survey", "find_root_keys", "survey_variants", "variants_of", "why_not_in_mid_run"]
