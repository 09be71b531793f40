"""How a run of format 1 read its table, so that it resumes and is tested on the same data.

Its reader knew fewer spellings: it took "61.3 kg" for a category, say, and "NA" for a class. What
it decided is in the run's `about`. Those decisions then replace today's, and nothing is inferred.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lrsearch.zoo.tables.columns import ColumnType

MARKER = {"table_reader": 2}
"""In the `about` of every later run."""


@dataclass(frozen=True)
class Format1Columns:
    features: Mapping[str, ColumnType]
    kind: str
    classes: Sequence[str]
    """Empty unless the target is one column of classes."""

    @classmethod
    def of(cls, about: Mapping[str, Any] | None) -> Self | None:
        """None for a new run, and for one that today's reader started."""
        if not about or "targets" not in about or MARKER.keys() <= about.keys():
            return None
        targets, features = about["targets"], about.get("table", {}).get("features", ())
        has_classes = targets["kind"] == "classification" and not targets["multilabel"]
        types = {feature["name"]: ColumnType(feature["type"]) for feature in features}
        return cls(types, targets["kind"], targets["names"] if has_classes else ())
