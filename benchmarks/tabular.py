"""The study that `lrsearch init --data` writes, beside scikit-learn's untuned gradient boosting.

    python -m benchmarks.tabular [--tables Adult churn] [--seed 1] [--set model.members=1]

Both get the same three quarters of a table's rows, and are scored on the other quarter: by the
RMSE for a quantity, and by the log loss for classes. lrsearch reads its rows from a CSV file.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from sklearn import ensemble, metrics
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

import lrsearch
from benchmarks.real_tables import DEVELOPMENT, HELD_OUT
from lrsearch.cli.studies import init

TABLES = DEVELOPMENT | HELD_OUT


def with_boosting(table, train, test, seed):
    """Text columns are categories. It takes at most 255 levels, so the rarest are merged."""
    inputs, new = train.drop(columns=table.target), test.drop(columns=table.target)
    text = [name for name in inputs if inputs[name].dtype.kind not in "iuf"]
    if text:
        encoder = OrdinalEncoder(
            max_categories=254, handle_unknown="use_encoded_value", unknown_value=-1
        )
        inputs[text] = encoder.fit_transform(inputs[text].astype(str))
        new[text] = encoder.transform(new[text].astype(str))
    kind = "Regressor" if table.is_regression else "Classifier"
    model = getattr(ensemble, f"HistGradientBoosting{kind}")(
        categorical_features=text or None, random_state=seed
    )
    model.fit(inputs, train[table.target])
    return model.predict(new) if table.is_regression else model.predict_proba(new)


def with_lrsearch(table, train, test, assignments):
    with tempfile.TemporaryDirectory() as name:
        study, file = Path(name) / "study.yaml", Path(name) / "train.csv"
        train.to_csv(file, index=False)
        kind = [f"data.kind={'regression' if table.is_regression else 'classification'}"]
        with contextlib.redirect_stdout(io.StringIO()):
            init(study, file, table.target, kind + assignments)
        result = lrsearch.run(study, output=Path(name) / "run", quiet=True)
        found = lrsearch.predict(result, test.drop(columns=table.target))
    if table.is_regression:
        return found[table.target].to_numpy()
    return found[[f"p_{each}" for each in sorted(set(train[table.target]))]].to_numpy()


def scores(table, truth, found):
    """The error that is compared, and a second score for the eye."""
    if table.is_regression:
        return metrics.root_mean_squared_error(truth, found), metrics.r2_score(truth, found)
    found, classes = found / found.sum(1, keepdims=True), sorted(set(truth))
    if len(classes) == 2:
        return metrics.log_loss(truth, found), metrics.roc_auc_score(truth, found[:, 1])
    return metrics.log_loss(truth, found), metrics.top_k_accuracy_score(truth, found, k=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0, help="of the split and of both models")
    parser.add_argument("--set", nargs="+", default=[], help="keys that override init's")
    options = parser.parse_args()
    print("| table | rows x columns | tabular | boosting | ratio | R², AUROC or accuracy | CPU s |")
    print("| --- " * 7 + "|")
    ratios = []
    for name in options.tables:
        table = TABLES[name]
        frame = table.read()
        classes = None if table.is_regression else frame[table.target]
        train, test = train_test_split(frame, random_state=options.seed, stratify=classes)
        began = time.process_time()
        found = with_lrsearch(table, train, test, [f"seed={options.seed}", *options.set])
        seconds, truth = time.process_time() - began, test[table.target].to_numpy()
        ours = scores(table, truth, found)
        theirs = scores(table, truth, with_boosting(table, train, test, options.seed))
        ratios.append(ours[0] / theirs[0])
        print(
            f"| {name} | {len(frame):,} x {frame.shape[1] - 1} | {ours[0]:.4g} | {theirs[0]:.4g} "
            f"| {ratios[-1]:.3f} | {ours[1]:.3f}, {theirs[1]:.3f} | {seconds:.0f} |",
            flush=True,
        )
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
