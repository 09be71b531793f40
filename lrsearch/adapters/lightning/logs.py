"""What a module logs, from Lightning's own collections of results."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lrsearch.adapters.lightning.logged_names import score_name
from lrsearch.core.records import Scores
from lrsearch.execution.frameworks.paused_loop import Evaluation

_SUMS = ("value", "cumulated_batch_size")


def listen(results: Any, heard: Callable[[str, Any, Any, int], None]) -> None:
    """Call `heard(key, metric, value, batch size)` before each logged value is added up."""
    update = type(results).update_metrics

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        heard(key, results[key], value, batch_size)
        update(results, key, value, batch_size)

    results.update_metrics = update_metrics


def name_of(metric: Any) -> str:
    meta = metric.meta
    is_numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
    return f"{meta.name}/dataloader_idx_{meta.dataloader_idx}" if is_numbered else meta.name


def epoch_values(results: Any) -> dict[str, Tensor]:
    """Those that are reduced over the epoch, so far."""
    used = (each for each in results.values() if each.meta.on_epoch and not each.has_reset)
    return {name_of(each): results._get_cache(each, on_step=False) for each in used}


def epoch_sums(results: Any) -> dict[str, dict[str, Tensor]]:
    """What those values are computed from. Metric objects are a part of the module."""
    return {
        key: {name: vars(each)[name] for name in _SUMS if name in vars(each)}
        for key, each in results.items()
        if each.is_tensor and each.meta.on_epoch and not each.has_reset
    }


def as_scores(logged: Mapping[str, Any], split: str) -> Scores:
    """By the history's names. With several loaders, "loss" is the first one's."""
    scores: dict[str, float] = {}
    # Of "acc" and "val_acc", the one that names the split keeps the short name.
    for name in sorted(logged, key=lambda name: score_name(name, split) == name):
        short = score_name(name, split)
        scores[f"{short}_" if short in scores else short] = float(logged[name])
    if "loss_dataloader_idx_0" in scores:
        scores.setdefault("loss", scores["loss_dataloader_idx_0"])
    return scores


class EvaluationLog:
    """Fills in an `Evaluation` while one of Lightning's evaluation loops runs."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self._split = "test" if evaluation.split == "test" else "valid"
        self._of_batch: dict[str, Any] = {}
        self._on_step: dict[str, list[tuple[Any, int]]] = {}

    def follow(self, results: Any) -> None:
        self._results = results
        listen(results, self._heard)

    def _heard(self, _: str, metric: Any, value: Any, batch_size: int) -> None:
        name = name_of(metric)
        if metric.is_tensor:
            self._of_batch[score_name(name, "test")] = value
            if not metric.meta.on_epoch:
                self._on_step.setdefault(name, []).append((value, batch_size))
        elif (rises := value.higher_is_better) is not None:
            self.evaluation.directions[score_name(name, self._split)] = "max" if rises else "min"

    def batch_ended(self, returned: Any, rows: int, loader: int) -> None:
        logged, self._of_batch, output = self._of_batch, {}, dict[str, Any](weight=rows)
        if isinstance(returned, Mapping):
            output |= {key: returned[key] for key in ("predictions", "targets") if key in returned}
            losses = (v for name, v in returned.items() if score_name(str(name), "test") == "loss")
            returned = next(losses, None)
        elif any(
            returned is value or _is_same_number(returned, value) for value in logged.values()
        ):
            returned = None  # it is logged under a name that does not call it a loss
        loss = logged.get("loss", logged.get("loss_dataloader_idx_0", returned))
        if (
            not loader
            and isinstance(loss, Tensor)
            and loss.numel() == 1
            and loss.is_floating_point()
        ):
            output["loss"] = loss.detach().reshape(())
        if not self.evaluation.needs_outputs:
            output = {key: output[key] for key in ("loss", "weight") if key in output}
        self.evaluation.outputs.append(output)
        self.evaluation.after_batch(output)

    def ended(self) -> None:
        """A value that is logged only for each step gets its mean."""
        means = {
            name: sum(float(value) * size for value, size in pairs) / sum(size for _, size in pairs)
            for name, pairs in self._on_step.items()
        }
        self.evaluation.scores = as_scores(means | epoch_values(self._results), self._split)


def _is_same_number(one: Any, other: Tensor) -> bool:
    return isinstance(one, Tensor) and one.numel() == 1 and bool(one == other)
