"""Batches that are addressed by step, from any loader."""

from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.data.joined_loader import growth, joined, transformed_like, with_all_data
from lrsearch.training.data.loaders import (
    is_indexed,
    length_of,
    passes_over,
    rows_of,
    with_batch_size,
)
from lrsearch.training.data.subset import representative_batches
from lrsearch.training.data.variant_batches import StepScale, VariantBatches
