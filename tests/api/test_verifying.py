import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, random_split

import lrsearch
from lrsearch import InputError
from lrsearch.engine.verification.significance import judged, sample_noise
from lrsearch.store.verification import SeedPair, Verification
from lrsearch.task import Task
from tests import tiny
from tests.zoo.samples import houses


def steady_task(lr=0.05, **options):
    """No seed changes this task, so a plain loop gives the right scores."""
    task = tiny.make_task(lr, **options)
    data = {
        f"{split}_loader": tiny.batches(count, 16, seed)
        for seed, (split, count) in enumerate({"train": 80, "valid": 32, "test": 32}.items())
    }
    return replace(task, **data)


def greedy(task, **settings):
    return tiny.greedy(task, **{"gammas": [2]} | settings)


def mean_loss(task, loader):
    with torch.no_grad():
        return sum(task.loss(task.model(x), y).item() for x, y in loader) / len(loader)


def plain_test_loss(task, epochs, after_step=None, after_epoch=None, accumulate=1, patience=99):
    """The test loss of the epoch with the best validation loss."""
    scores, batches = [], task.train_loader
    for _ in range(epochs):
        for first in range(0, len(batches), accumulate):
            x, y = map(torch.cat, zip(*batches[first : first + accumulate], strict=True))
            task.optimizer.zero_grad()
            task.loss(task.model(x), y).backward()
            task.optimizer.step()
            after_step and after_step()
        scores.append((mean_loss(task, task.valid_loader), mean_loss(task, task.test_loader)))
        after_epoch and after_epoch(scores[-1][0])
        if len(scores) - 1 - scores.index(min(scores)) >= patience:
            break
    return min(scores)[1]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_both_recipes_score_as_in_a_plain_loop_even_if_the_users_model_has_trained_since():
    task = steady_task(lr=0.003, optimizer="adamw")
    result = greedy(task, epochs=4)
    original = plain_test_loss(task, 4)  # this trains the objects that the search was given
    fresh = steady_task(optimizer="adamw")
    found = plain_test_loss(fresh, 4, result.schedule.scheduler(fresh.optimizer).step)

    verification = lrsearch.verify(result, seeds=2, quiet=True)
    assert (verification.found, verification.original) == pytest.approx((found, original))
    assert verification.difference == pytest.approx(found - original)
    assert (verification.column, verification.outcome) == ("test_loss", "unclear")
    assert "no seed changed the training" in verification.verdict
    assert verification.recipe == (
        "AdamW (lr 0.003, weight_decay 0.01), at a constant rate, for 4 epochs"
    )
    assert "not the model's starting weights" in verification.seeds_change


def one_cycle(optimizer, updates):
    return lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=updates)


def on_a_plateau(optimizer, _):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=0, threshold=0.3)


def halving(optimizer, _):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.slow
def test_the_original_has_the_users_envelope_but_not_the_searchs():
    task = steady_task()
    decay = lr_scheduler.LambdaLR(task.optimizer, lambda step: 1 - step / 15)
    given = greedy(steady_task(), envelope=lambda progress: 1 - progress)
    verification = lrsearch.verify(given.folder, 1, task=steady_task(), quiet=True)
    assert verification.original == pytest.approx(plain_test_loss(task, 3, decay.step))
    assert (
        "a constant rate"
        in lrsearch.verify(tiny.search(steady_task(), epochs=1), 1, quiet=True).recipe
    )


@pytest.mark.slow
@pytest.mark.parametrize("by", ["step", "epoch"])
def test_a_scheduler_on_a_plain_optimizer_is_stepped_as_its_length_says(by):
    task = steady_task()
    optimizer = task.optimizer
    own = one_cycle(optimizer, 15) if by == "step" else lr_scheduler.CosineAnnealingLR(optimizer, 3)
    verification = lrsearch.verify(greedy(task, gammas=[1]), 1, quiet=True)
    expected = plain_test_loss(task, 3, **{f"after_{by}": lambda *_: own.step()})
    assert verification.original == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_an_unknown_scheduler_gives_no_verdict_until_the_baseline_names_it():
    task = steady_task()
    attached = on_a_plateau(task.optimizer, 0)
    result = greedy(task, gammas=[1])
    assert "no verdict on your own recipe" in lrsearch.verify(result, 1, quiet=True).verdict
    del attached
    for gamma in (0.5, 0.1):  # the two functions have one name
        make = lambda optimizer, gamma=gamma: lr_scheduler.ExponentialLR(optimizer, gamma)  # noqa: E731
        baseline = {"lr": 0.02, "momentum": 0.5, "scheduler": make, "interval": "epoch"}
        verification = lrsearch.verify(result, 1, baseline=baseline, quiet=True)
        task = steady_task(lr=0.02)
        task.optimizer.param_groups[0]["momentum"] = 0.5
        own = make(task.optimizer)
        expected = plain_test_loss(task, 3, after_epoch=lambda _, own=own: own.step())
        assert verification.original == pytest.approx(expected, rel=1e-5)
        assert not verification.lacks_scheduler
    with pytest.raises(InputError, match=r"baseline\.momentun: .*momentum"):
        lrsearch.verify(result, baseline={"momentun": 0.5}, quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 32], ids=["by batches", "by rows"])
def test_the_noise_of_the_test_sample_is_the_standard_error_of_its_parts(size):
    task = replace(steady_task(), test_loader=tiny.batches(32, size, 2))
    result = greedy(task, epochs=1, gammas=[3])
    [pair] = lrsearch.verify(result, 1, quiet=True).pairs
    plain_test_loss(task, 1)
    x, y = tiny.points(32, 2)
    found, original = (
        nn.functional.cross_entropy(model(x), y, reduction="none").detach()
        for model in (result.model, task.model)
    )
    gaps = found - original
    parts = gaps.view(8, 4).mean(1) if size == 4 else gaps.view(4, 8).mean(0)
    assert pair.sample_noise == pytest.approx(stats.sem(parts), rel=1e-3)
    other = replace(steady_task(), test_loader=tiny.batches(2, 2, 5))
    [again] = lrsearch.verify(result, 1, task=other, quiet=True).pairs
    assert again.found != pair.found and again.sample_noise is None


def test_a_gap_that_is_only_the_test_samples_luck_is_seldom_called_clear():
    generator, clear = torch.Generator().manual_seed(0), 0
    for _ in range(300):
        parts = torch.randn(8, generator=generator).double()
        noise = sample_noise(((parts.sum() - parts) / 7).tolist(), [0.0] * 8)
        gaps = parts.mean() + 0.01 * torch.randn(3, generator=generator)
        clear += verdict_on([(gap, 0.0) for gap in gaps.tolist()], noise=noise).outcome != "unclear"
    assert 5 <= clear <= 25  # 15 are expected of a 95% interval


def test_the_original_keeps_the_users_patience():
    result = greedy(steady_task(lr=0.6), epochs=12, patience=1, gammas=[1])
    expected = plain_test_loss(steady_task(lr=0.6), 12, patience=1)
    assert lrsearch.verify(result, 1, quiet=True).original == pytest.approx(expected)


def test_auto_is_compared_with_adamws_defaults_over_the_same_length():
    result = tiny.search(replace(steady_task(), optimizer="auto"), epochs=None, budget="8 epochs")
    verification = lrsearch.verify(result, 1, quiet=True)
    task = steady_task(lr=1e-3, optimizer="adamw")
    steps = [batch for _ in range(8) for batch in task.train_loader][: result.schedule.steps]
    expected = plain_test_loss(replace(task, train_loader=steps), 1)
    assert verification.original == pytest.approx(expected)
    assert "AdamW (lr 0.001, weight_decay 0.01) in place of auto" in verification.recipe


class Recorder(lrsearch.Callback):
    """Notes, for each whole run, its first weight and the rows of its first epoch."""

    def on_run_start(self, state):
        self.first, self.rows = next(state.model.parameters()).flatten()[0].item(), []

    def on_batch_start(self, state):
        self.rows = [*getattr(self, "rows", []), *state.batch[0][:, 0].tolist()]

    def on_run_end(self, state):
        with Path("seen.jsonl").open("a") as file:
            print(json.dumps([self.first, self.rows]), file=file)


def split_by_the_seed(width):
    train, valid, test = random_split(TensorDataset(*tiny.points(40, 0)), [24, 8, 8])
    model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loaders = DataLoader(train, 8, shuffle=True), DataLoader(valid, 8)
    return Task(model, optimizer, nn.CrossEntropyLoss(), *loaders, test_loader=DataLoader(test, 8))


@pytest.mark.parametrize("kind", ["function", pytest.param("table", marks=pytest.mark.slow)])
def test_a_seed_changes_the_weights_and_order_for_both_recipes_but_never_the_split(kind):
    study = {"task": split_by_the_seed, "search": {"space": {"task.width": [3]}}}
    if kind == "table":
        Path("houses.csv").write_text(houses(40), "utf-8")
        data = {"name": "table", "path": "houses.csv", "target": "price", "test": 0.2}
        study = {"data": data | {"batch_size": 8}, "model": "mlp"}
    result = lrsearch.run(study, epochs=1, strategy="greedy", callbacks=[Recorder()], quiet=True)
    verification = lrsearch.verify(result, seeds=2, quiet=True)

    searched, *runs = map(json.loads, Path("seen.jsonl").read_text().splitlines())
    assert runs[0] == runs[1] and runs[2] == runs[3]
    for part in (0, 1):
        assert searched[part] != runs[0][part] != runs[2][part]
    assert sorted(searched[1]) == sorted(runs[0][1]) == sorted(runs[2][1])
    assert len(searched[1]) == 24
    assert "changes the starting weights," in verification.seeds_change


@pytest.mark.slow
def test_the_command_says_the_cost_first_reuses_seeds_and_leaves_the_runs_files_alone():
    shutil.copytree(tiny.ROOT / "tests/compatibility/format-1", ".", dirs_exist_ok=True)
    before = contents("run")
    assert "has not finished" in tiny.command("verify", "run").err
    assert contents("run") == before
    assert tiny.command("run", "study.yaml", "--output", "run").code == 0

    Path("run/verification/seed-1-found").mkdir(parents=True)
    Path("run/verification/seed-1-found/notes.txt").write_text("mine")
    before = contents("run")
    first = tiny.command("verify", "run", "--seeds", 1)
    assert first.err.startswith("This will cost 2 runs, or 16 epochs")
    assert "favours the search" in first.out and "SGD (lr 0.01, momentum 0.9)" in first.out
    second = tiny.command("verify", "run", "--seeds", 2, "--json")
    assert "cost 2 runs" in second.err and "seed 1" not in second.err
    record = json.loads(second.out)
    found, original = ([p[n]["valid_loss"] for p in record["pairs"]] for n in ("found", "original"))
    low, high = record["interval"]
    assert (low + high) / 2 == pytest.approx(sum(found) / 2 - sum(original) / 2)
    assert all(pair["sample_noise"] > 0 for pair in record["pairs"])
    assert ("favours the search" in record["verdict"]) == (record["outcome"] == "better")
    assert not tiny.command("verify", "run", "--seeds", 2).err
    assert before.items() <= contents("run").items()
    assert not list(Path("run").rglob("*.lrsearch-tmp"))

    named = tiny.command("verify", "run", "--seeds", 1, "--baseline", "lr=3e-2")
    assert "the baseline" in named.out and "SGD (lr 0.03, momentum 0.9)" in named.out


def test_an_optimizer_that_has_trained_since_its_groups_were_searched_starts_afresh():
    task = steady_task(lr=0.003, optimizer="adamw")
    result = tiny.search(task, epochs=2, space="auto")
    expected = plain_test_loss(task, 2)
    assert lrsearch.verify(result, 1, quiet=True).original == pytest.approx(expected)


def test_a_model_with_lazy_layers_starts_from_the_runs_weights():
    def lazy():
        model = nn.Sequential(nn.LazyLinear(3))
        return replace(steady_task(), model=model, optimizer=torch.optim.SGD(model.parameters()))

    result = greedy(lazy(), epochs=1)
    verification = lrsearch.verify(result.folder, 1, task=lazy(), quiet=True)
    assert verification.found == pytest.approx(result.summary["test"]["test_loss"])


@pytest.mark.slow
def test_a_run_that_was_made_longer_in_its_folder_is_verified_anew():
    short = lrsearch.verify(greedy(steady_task(), epochs=1, output="run"), 1, quiet=True)
    longer = lrsearch.verify(greedy(steady_task(), epochs=2, output="run"), 1, quiet=True)
    assert short.original == pytest.approx(plain_test_loss(steady_task(), 1))
    assert longer.original == pytest.approx(plain_test_loss(steady_task(), 2))


@pytest.mark.slow
def test_an_extended_run_is_verified_and_replayed_over_its_whole_length():
    longer = lrsearch.extend(tiny.search(steady_task(), epochs=2), epochs=4, quiet=True)
    verification, task = lrsearch.verify(longer, 1, quiet=True), steady_task()
    assert verification.original == pytest.approx(plain_test_loss(steady_task(), 4))
    scheduler, scores = longer.schedule.scheduler(task.optimizer), []

    def after_step():
        scheduler.step()
        scores.append((mean_loss(task, task.valid_loader), mean_loss(task, task.test_loader)))

    plain_test_loss(task, 4, after_step)
    validated = {5, 10, 15, 20, *(segment.end for segment in longer.schedule.segments)}
    assert verification.found == pytest.approx(min(scores[step - 1] for step in validated)[1])
    assert lrsearch.replay(longer, all_data=True, to="latest", quiet=True).schedule.steps == 4 * 7


@pytest.mark.slow
def test_the_found_variant_meets_the_studys_own_batch_size_and_clipping():
    train, valid = (DataLoader(TensorDataset(*tiny.points(*n)), 16) for n in ((80, 0), (32, 1)))
    task = replace(steady_task(), train_loader=train, valid_loader=valid)
    space = {"data.batch_size": [10, 8], "clip_norm": [0.05, 0.1]}
    result = tiny.search(task, epochs=2, space=space, budget=6)
    verification = lrsearch.verify(result, 1, quiet=True)
    assert verification.original == pytest.approx(plain_test_loss(steady_task(), 2))
    replayed = lrsearch.replay(result, quiet=True).history.valid_loss.min()
    assert verification.pairs[0].found["valid_loss"] == pytest.approx(replayed)
    assert "with clip_norm as given, data.batch_size as given" in verification.recipe

    size = result.schedule[0]["data.batch_size"]
    final = lrsearch.replay(result, all_data=True, to="latest", quiet=True)
    assert final.schedule.steps == 2 * math.ceil(112 / size)


@pytest.mark.slow
def test_seeds_take_the_folds_in_turn():
    result = greedy(lambda fold: steady_task(0.01 * (1 + fold)), epochs=1, folds=2)
    pairs = lrsearch.verify(result, quiet=True).pairs
    expected = [plain_test_loss(steady_task(lr), 1) for lr in (0.01, 0.02, 0.01)]
    assert [pair.original["test_loss"] for pair in pairs] == pytest.approx(expected)
    assert [pair.fold for pair in pairs] == [0, 1, 0]


def test_an_original_that_diverges_has_no_score():
    result = greedy(steady_task(lr=1e9), planned_lrs=[[0.1]], gammas=[1])
    verification = lrsearch.verify(result, 2, quiet=True)
    assert (verification.original, verification.interval) == (None, None)
    assert verification.verdict == (
        "The found schedule is better than the original recipe at a constant rate: the original "
        "diverged on 2 of 2 seeds."
    )
    assert "diverged, diverged" in str(verification)


def test_bad_requests_change_nothing():
    folder = greedy(steady_task(), epochs=1).folder
    before = contents(folder)
    other_data = replace(steady_task(), train_loader=tiny.batches(80, 16, 7))
    for message, keywords in {
        "task=": {},
        "1 or more": {"seeds": 0},
        "baseline.lr: should be greater": {"task": steady_task(), "baseline": {"lr": 0}},
        "the interval": {"task": steady_task(), "baseline": {"scheduler": halving}},
        "takes no epochs": {"task": steady_task(), "epochs": 5},
        "optimizer.lr: was": {"task": steady_task(lr=0.5)},
        "first training batch": {"task": other_data},
    }.items():
        with pytest.raises(InputError, match=message):
            lrsearch.verify(folder, quiet=True, **keywords)
    assert contents(folder) == before and not (folder / "verification").exists()
    with pytest.raises(InputError, match="searched nothing"):
        lrsearch.verify(tiny.search(steady_task(), epochs=1, strategy="fixed"))


def verdict_on(pairs, direction="min", noise=0.0):
    scores = [[value if value is None else {"score": value} for value in pair] for pair in pairs]
    pairs = tuple(SeedPair(seed, *pair, None, noise, 8) for seed, pair in enumerate(scores))
    return judged(Verification("", "score", direction, "", "", pairs))


@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=8),
    st.integers(-150, 150),
    st.sampled_from(["min", "max"]),
)
def test_without_noise_in_the_sample_the_verdict_is_that_of_a_paired_t_test(
    pairs, shift, direction
):
    assume(len({found - original for found, original in pairs}) > 1)
    pairs = [((found + shift) / 100, original / 100) for found, original in pairs]
    test, verification = stats.ttest_rel(*zip(*pairs, strict=True)), verdict_on(pairs, direction)
    assert verification.interval == pytest.approx(tuple(test.confidence_interval()))
    clear = "better" if (test.statistic > 0) == (direction == "max") else "worse"
    assert verification.outcome == (clear if test.pvalue < 0.05 else "unclear")
    assert ("no clear difference" in verification.verdict) == (test.pvalue >= 0.05)


@pytest.mark.parametrize(
    ("pairs", "outcome"),
    [
        ([(0.1, 0.9)], "unclear"),
        ([(0.5, 0.5)] * 3, "unclear"),
        ([(0.1, 0.9)] * 3, "unclear"),
        ([(0.1, 0.11), (0.2, 0.21)], "unclear"),  # counts that happen to differ alike
        ([(0.1, 0.9), (0.11, 0.9), (None, 0.9)], "unclear"),
        ([(0.1, 0.9), (0.11, 0.9), (0.1, None)], "better"),
        ([(0.9, 0.1), (0.9, 0.11), (0.1, None)], "unclear"),
        ([(None, 0.9), (None, 0.8)], "worse"),
        ([(None, None), (0.1, None)], "unclear"),
    ],
)
def test_what_a_t_test_cannot_judge(pairs, outcome):
    assert verdict_on(pairs).outcome == outcome
