"""Small real runs, one for each kind of folder that the analysis has to read."""

import lrsearch
from tests.analysis.simulated import HOSTILE
from tests.tiny import make_task

SMALL = {
    "epochs": 4,
    "data": {"name": "digits", "limit": 240, "batch_size": 24, "test": 0.1},
    "model": {"name": "mlp", "hidden": [16], "dropout": 0.1},
}
SPACE = {
    "weight_decay": {"gammas": [0.25, 1, 4], "high": 1},
    "model.dropout": {"low": 0, "high": 0.5},
    "betas": [[0.9, 0.999], [0.8, 0.9]],
    "accumulate": [1, 2],
}
RANGES = {"model.dropout": {"low": 0, "high": 0.5}, "beta1": {"low": 0.5, "high": 0.95}}
STUDIES = {
    "default": SMALL,
    "spaced": SMALL
    | {
        "optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.01},
        "search": {"budget": 6, "space": SPACE},
    },
    "ranges": SMALL | {"search": {"space": RANGES, "budget": 5}},
    "optimizers": SMALL
    | {"optimizer": "auto", "epochs": None, "search": {"budget": "8 epochs", "pruner": "none"}},
    "variants": SMALL
    | {
        "search": {
            "space": {"model.hidden": [[4], [32, 32]], "data.batch_size": [12, 40]},
            "budget": 4,
        }
    },
    "folds": SMALL | {"folds": 2},
}


def do_nothing(state, value):
    pass


CALLS = {
    "every state": {
        "epochs": 8,
        "gammas": [0.1, 0.5, 1, 2, 1e30],
        "budget": 4,
        "metrics": "accuracy",
    },
    "by accuracy": {"metrics": "accuracy", "monitor": "valid_accuracy", "strategy": "greedy"},
    "widths": {"task": make_task, "space": {"task.width": [2, 16]}, "budget": 4},
    "hostile": {
        "name": HOSTILE,
        "epochs": 2,
        "strategy": "greedy",
        "metrics": {HOSTILE: lambda output, target: 1.0},
        "space": {HOSTILE: {"choices": [HOSTILE, "@plain"], "apply": do_nothing}},
    },
}


def train(name, folder):
    if name in STUDIES:
        return lrsearch.run(STUDIES[name], output=folder, quiet=True)
    settings = {"task": make_task(), "epochs": 4} | CALLS[name]
    return lrsearch.search(**settings, output=folder, quiet=True)
