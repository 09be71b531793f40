"""Measure what the cache lacks, then report on all that it holds for these tasks and seeds.

After a change to lrsearch, give a new --tag. After a change to a task or a peer, delete the cache.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib

from benchmarks.quality import report
from benchmarks.quality.cells import Cache, Cell, cells, parse_change
from benchmarks.quality.methods import METHOD_GROUPS, METHODS
from benchmarks.quality.plot import plot
from benchmarks.quality.tasks import PROBLEMS, SEEDS, TASK_GROUPS


def change(text: str) -> str:
    parse_change(text)
    return text


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    for flag, names in (
        ("--methods", [*METHOD_GROUPS, *METHODS]),
        ("--tasks", [*TASK_GROUPS, *PROBLEMS]),
    ):
        add(flag, nargs="+", choices=names, default=["all"], metavar="NAME", help=", ".join(names))
    add("--seeds", nargs="+", type=int, default=SEEDS)
    add("--starts", nargs="+", type=float, help="starting rates, as multiples of the usual one")
    add("--quick", action="store_true", help="short for --methods peers lrsearch --seeds 0")
    add(
        "--set",
        nargs="+",
        action="extend",
        type=change,
        default=[],
        metavar="NAME=VALUE",
        help="more keywords for lrsearch.search, such as tie=0",
    )
    add("--tag", default="latest", help="the name that lrsearch's cells are kept under")
    add("--keep", action="store_true", help="keep lrsearch's run folders beside its cells")
    add("--report", action="store_true", help="measure nothing")
    add("--plot", type=Path, metavar="FILE.png")
    add("--cache", type=Path, default=Path(__file__).parents[1] / ".cache" / "quality")
    add("--jobs", type=int, default=joblib.cpu_count())
    if parser.parse_args().quick:
        parser.set_defaults(methods=["peers", "lrsearch"], seeds=SEEDS[:1])
    return parser.parse_args()


def _expand(names: Sequence[str], groups: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in groups.get(name, [name])))


def _stages(own: list[Cell], method: str) -> Iterator[list[Cell]]:
    """A method's cells, after those of the peers that they are compared with."""
    for peer in dict.fromkeys(["oracle", METHODS[method].rival]):
        yield list(dict.fromkeys(cell.of(peer) for cell in own))
    yield own


def _measure(cache: Cache, cell: Cell) -> str:
    return report.line(cell, cache.outcome(cell), cache)


def main() -> None:
    options = _options()
    cache = Cache(options.cache, options.tag, options.keep)
    tasks = _expand(options.tasks, TASK_GROUPS)
    with joblib.Parallel(options.jobs, batch_size=1, return_as="generator_unordered") as parallel:
        for method in [] if options.report else _expand(options.methods, METHOD_GROUPS):
            own = list(cells(method, tasks, options.seeds, options.starts, options.set))
            for stage in _stages(own, method):
                finished = cache.finished()
                missing = [cell for cell in stage if cell not in finished]
                for line in parallel(joblib.delayed(_measure)(cache, cell) for cell in missing):
                    print(line, flush=True)

    results = report.results(cache, tasks, options.seeds, options.starts)
    if results.empty:
        raise SystemExit(f"{options.cache} holds nothing for these tasks and seeds.")
    print(f"\n{report.tables(results)}")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
