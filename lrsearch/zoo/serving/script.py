"""Predicts for new files with the model in this folder, and prints a CSV table.

    python predict.py INPUT... > predictions.csv

In a program of your own, `load()` gives a function from paths or DataFrames to a DataFrame.
model.json says how inputs are prepared and what the outputs mean.
"""

import argparse
import functools
import importlib
import inspect
import json
import operator
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE), str(HERE / "own_code")]

from lrsearch.core.errors import InputError  # noqa: E402
from lrsearch.zoo.serving.predictions import Predictor, as_csv  # noqa: E402


def load() -> Predictor:
    description = json.loads((HERE / "model.json").read_text("utf-8"))
    models = [torch.export.load(HERE / each["file"]).module() for each in description["models"]]
    return Predictor(description, models, own_transform)


def own_transform(transform: Mapping[str, Any], _: Any) -> Any:
    """An image transform of your own, which model.json names as "module:name"."""
    arguments = {k: os.path.expandvars(v) if type(v) is str else v for k, v in transform.items()}
    module, name = arguments.pop("name").split(":")
    target = operator.attrgetter(name)(importlib.import_module(module))
    bound = functools.partial(target, **arguments)
    return bound() if inspect.isclass(target) else bound


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict for new files or rows.")
    parser.add_argument("inputs", nargs="+", help="Images, folders of them, or tables.")
    parser.add_argument("--output", "-o", help="Write this CSV file, and any masks beside it.")
    arguments = parser.parse_args()
    try:
        predictions = load()(arguments.inputs, arguments.output)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    if not arguments.output:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        print(as_csv(predictions), end="")


if __name__ == "__main__":
    main()
