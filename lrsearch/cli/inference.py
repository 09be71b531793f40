"""Commands that use a trained model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lrsearch.cli.options import AsJson, Device, RunFolder, Trust, Weights, output_option
from lrsearch.core.words import counted, printable


def test(
    folder: RunFolder,
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "test",
    weights: Weights = "best",
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Print the loss and metrics of a run's model."""
    from lrsearch.api import testing

    chosen: Any = split
    scores = testing.test(folder, split=chosen, weights=weights, device=device)
    lines = [f"{printable(name)}: {value:.5g}" for name, value in scores.items()]
    print(json.dumps(scores, indent=2) if as_json else "\n".join(lines))


def predict(
    folder: RunFolder,
    inputs: Annotated[list[Path], typer.Argument(help="Images, folders of them, or a table.")],
    output: Annotated[Path | None, output_option("FILE.csv", "By default, print it.")] = None,
    weights: Weights = "best",
    device: Device = "auto",
    trust: Trust = False,
) -> None:
    """Predict for new rows or images, and print a CSV table."""
    from lrsearch.api import predicting
    from lrsearch.zoo.serving.predictions import as_csv

    table = predicting.predict(
        folder, inputs, output=output, weights=weights, device=device, trust=trust
    )
    if output:
        print(f"Wrote {counted(len(table), 'prediction')} to {output}.", file=sys.stderr)
    else:
        print(as_csv(table), end="")


def export(
    folder: RunFolder,
    output: Annotated[Path | None, output_option("FOLDER", "By default DIR-export.")] = None,
    weights: Weights = "best",
    trust: Trust = False,
) -> None:
    """Write the model into a folder that works without lrsearch."""
    from lrsearch.api import exporting
    from lrsearch.cli.printing import shell_line

    written = exporting.export(folder, output, weights=weights, trust=trust)
    print(f"Wrote {written}.")
    if (script := written / "predict.py").exists():
        print(f"Predict with: {shell_line('python', script, 'INPUT')} > predictions.csv")


def profile(
    folder: RunFolder,
    batch_size: Annotated[list[int] | None, typer.Option(help="Repeat for several.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure how fast the model answers at several batch sizes."""
    from lrsearch.api import profiling
    from lrsearch.cli.printing import frame_text

    sizes: dict[str, Any] = {"batch_sizes": batch_size} if batch_size else {}
    table = profiling.profile(folder, device=device, **sizes)
    print(table.to_json(orient="records", indent=2) if as_json else frame_text(table, ",.3f"))
