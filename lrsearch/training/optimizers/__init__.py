"""Optimizers, their groups, and the settings that a search moves."""

from lrsearch.training.optimizers.hyperparameters import (
    HyperparameterSetter,
    is_decay_rate,
    optimizer_settings,
    own_rates,
)
from lrsearch.training.optimizers.muon import Muon, muon_groups
from lrsearch.training.optimizers.natural_groups import (
    decays_by_itself,
    embedding_factor,
    split_groups,
)
from lrsearch.training.optimizers.schedulers import SchedulerCallback
