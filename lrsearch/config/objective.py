"""The `optimizer:` and `loss:` sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from lrsearch.config.settings import (
    NonNegative,
    Positive,
    Share,
    Spec,
    faults_of,
    invalid,
    is_import_path,
    unknown_name,
)
from lrsearch.core.errors import Fault, did_you_mean

# Each name with its class in torch and its keys, so that a misspelling is found without torch.
OPTIMIZERS = {
    "auto": "AdamW",
    "adadelta": "Adadelta rho eps weight_decay",
    "adafactor": "Adafactor beta2_decay eps d weight_decay",
    "adagrad": "Adagrad lr_decay weight_decay initial_accumulator_value eps",
    "adam": "Adam betas eps weight_decay amsgrad decoupled_weight_decay",
    "adamax": "Adamax betas eps weight_decay",
    "adamw": "AdamW betas eps weight_decay amsgrad",
    "asgd": "ASGD lambd alpha t0 weight_decay",
    "lbfgs": "LBFGS max_iter max_eval tolerance_grad tolerance_change history_size line_search_fn",
    "muon": "Muon weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
    "nadam": "NAdam betas eps weight_decay momentum_decay decoupled_weight_decay",
    "radam": "RAdam betas eps weight_decay decoupled_weight_decay",
    "rmsprop": "RMSprop alpha eps weight_decay momentum centered",
    "rprop": "Rprop etas step_sizes",
    "sgd": "SGD momentum dampening weight_decay nesterov",
    "sparseadam": "SparseAdam betas eps",
}
LOSSES = {
    "cross_entropy": "CrossEntropyLoss label_smoothing weight",
    "nll": "NLLLoss weight",
    "bce_with_logits": "BCEWithLogitsLoss weight pos_weight",
    "mse": "MSELoss",
    "l1": "L1Loss",
    "mae": "L1Loss",
    "huber": "HuberLoss delta",
    "smooth_l1": "SmoothL1Loss beta",
}
_VALUES: dict[str, Any] = {
    **dict.fromkeys(["weight_decay", "momentum", "dampening", "beta"], NonNegative),
    **dict.fromkeys(["alpha", "rho", "eps"], NonNegative),
    **dict.fromkeys(["nesterov", "amsgrad", "centered"], bool),
    "betas": tuple[Share, Share],
    "label_smoothing": Share,
    "delta": Positive,
}


def _faults(section: Spec, known: Mapping[str, str], also: tuple[str, ...] = ()) -> list[Fault]:
    """Check a section's arguments, and convert "0.9" in quotes or `no` to their real types."""
    if is_import_path(section.name):
        return []
    if section.name not in known:
        return [unknown_name(section.name, known)]
    keys = [*known[section.name].split()[1:], *also]
    faults = []
    for key, value in section.arguments.items():
        if key not in keys:
            hint = did_you_mean(key, [*keys, *type(section).model_fields])
            faults.append(Fault((key,), f"unknown key{hint}"))
        elif key in _VALUES and value is not None and (key, section.name) != ("eps", "adafactor"):
            try:
                typed = TypeAdapter(_VALUES[key]).validate_python(value)
                (section.model_extra or {})[key] = typed
            except ValidationError as error:
                faults += [Fault((key, *each.key), each.message) for each in faults_of(error)]
    return faults


class OptimizerSettings(Spec):
    """One of torch.optim's by its lower-case name, or an import path; other keys are its own."""

    name: Annotated[str, Field(examples=list(OPTIMIZERS))] = "adamw"
    lr: Positive | None = None
    """Where the search starts; by default the optimizer's own."""
    decay_biases_and_norms: bool = True
    """If false, biases and normalization layers get no weight decay."""

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.name == "auto" and (self.lr or not self.decay_biases_and_norms):
            key = "lr" if self.lr else "decay_biases_and_norms"
            raise invalid(Fault((key,), "does not apply to auto, where the search sets everything"))
        if faults := _faults(self, OPTIMIZERS, also=("foreach", "fused")):
            raise invalid(*faults)
        return self


class LossSettings(Spec):
    """A loss by name or import path; other keys are its own."""

    name: Annotated[str, Field(examples=list(LOSSES))] = "cross_entropy"
    aux_weight: NonNegative = 0.4
    """The weight of a model's auxiliary outputs, such as Inception's."""

    @property
    def kind(self) -> str | None:
        """The kind of targets that this loss is for; None for the user's own loss."""
        if self.name not in LOSSES:
            return None
        for_classes = self.name in ("cross_entropy", "nll", "bce_with_logits")
        return "classification" if for_classes else "regression"

    @model_validator(mode="after")
    def _known(self) -> Self:
        if faults := _faults(self, LOSSES):
            raise invalid(*faults)
        return self
