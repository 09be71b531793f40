"""How a study describes an envelope."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lrsearch.config.settings import Code, Count, Positive, Settings, Share, invalid, is_import_path
from lrsearch.core.errors import Fault

_LONG_RUN = 1000
"""From so many steps on, noise and not the number of steps limits what a run learns."""

_KEYS = {
    "auto": set(),
    "constant": set(),
    "linear": {"final"},
    "polynomial": {"final", "power"},
    "cosine": {"final", "cycles"},
    "step": {"milestones", "factor"},
    "wsd": {"final", "decay"},
    "function": {"function"},
    "scheduler": {"scheduler", "interval"},
}


class EnvelopeSettings(Settings):
    """A fixed shape that multiplies the searched rate."""

    name: Literal[
        "auto", "constant", "linear", "polynomial", "cosine", "step", "wsd", "function", "scheduler"
    ]
    warmup: Annotated[Share, Field(lt=1)] = 0.0
    """The share of the run over which the rate rises from zero."""
    final: Share = 0.0
    """The last factor of a decay."""
    power: Positive = 2.0
    cycles: Count = 1
    milestones: tuple[Positive, ...] = ()
    """The epochs after which a step envelope multiplies the rate by `factor`."""
    factor: Positive = 0.1
    decay: Annotated[Share, Field(gt=0)] = 0.2
    """The share of the run that warmup-stable-decay spends decaying."""
    function: Code | None = None
    """`function(progress)`: the factor, for a progress from 0 to 1."""
    scheduler: Code | None = None
    """`scheduler(optimizer)` or `scheduler(optimizer, total)`: a torch LRScheduler."""
    interval: Literal["step", "epoch"] = "step"
    """How often the scheduler is stepped."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        if callable(value) or (isinstance(value, str) and is_import_path(value)):
            value = {"function": value}
        elif isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict) and "name" not in value:
            implied = [key for key in ("function", "scheduler") if key in value]
            return {"name": implied[0] if implied else None} | value
        return value

    def over(self, steps: int) -> "EnvelopeSettings":
        """What `auto` comes to: a short run needs a plateau, and a long one a long decay."""
        if self.name != "auto":
            return self
        if steps < _LONG_RUN:
            return EnvelopeSettings(name="wsd", warmup=self.warmup or 0.1, decay=0.5)
        return EnvelopeSettings(name="wsd", warmup=self.warmup or 0.05, decay=0.95)

    @model_validator(mode="after")
    def _keys_fit_the_shape(self) -> Self:
        own = _KEYS[self.name]
        faults = [
            Fault((key,), f"does not apply to a {self.name} envelope")
            for key, field in type(self).model_fields.items()
            if key not in {"name", "warmup", *own} and getattr(self, key) != field.default
        ]
        needed = own & {"milestones", "function", "scheduler"}
        faults += [Fault((key,), "is required") for key in needed if not getattr(self, key)]
        if faults:
            raise invalid(*faults)
        return self
