"""The Trainer's `compute_metrics` as one of lrsearch's function metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import denumpify_detensorize

from lrsearch.adapters.huggingface.template import TrainerTemplate

_FIELDS = ("predictions", "label_ids", "inputs", "losses")


@dataclass(frozen=True)
class TrainerMetrics:
    """`lengths` has the number of batches in each evaluation set, where that is known."""

    template: TrainerTemplate
    lengths: Mapping[str, int | None]

    def __call__(self, batches: Sequence[EvalPrediction], sets: Sequence[str]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for name in dict.fromkeys(sets):
            own = [batch for batch, its in zip(batches, sets, strict=True) if its == name]
            try:
                computed = self._computed(own)
            except Exception:
                # The function was written for the whole set, and may rely on its size or classes.
                if len(own) >= (self.lengths.get(name) or 0):
                    raise
                continue
            prefix = f"{name}_" if name else ""
            scores |= {
                prefix + key.removeprefix(f"eval_{prefix}"): float(value)
                for key, value in denumpify_detensorize(computed).items()
                if isinstance(value, Real)
            }
        return scores

    def _computed(self, batches: Sequence[EvalPrediction]) -> Any:
        trainer = self.template.make()
        if trainer.args.batch_eval_metrics:
            for batch in batches:
                computed = trainer.compute_metrics(batch, compute_result=batch is batches[-1])
            return computed
        fields = {}
        for field in _FIELDS:
            joined = EvalLoopContainer(trainer.args.eval_do_concat_batches, padding_index=-100)
            for batch in batches:
                if (part := getattr(batch, field)) is not None:
                    joined.add(part)
            fields[field] = joined.get_arrays()
        return trainer.compute_metrics(EvalPrediction(**fields))
