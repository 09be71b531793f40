"""What a first launch finds out about a script, and how trials are then scored."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.scripts.forked import by_hand
from lrsearch import InputError
from lrsearch.core.records import Branch, TrainRequest
from lrsearch.execution.scripts.executor import ScriptExecutor
from lrsearch.execution.scripts.output import TrialOutput
from lrsearch.execution.scripts.survey import survey
from tests.scripts.tools import facts_of, launcher_of, losses_of_a_trial, scored, write_loop

pytestmark = pytest.mark.usefixtures("forks")
SCHEDULERS = "from torch.optim.lr_scheduler import *\nscheduler = "


@pytest.mark.parametrize(
    ("scheduler", "every", "steps", "peak"),
    [
        ("LambdaLR(optimizer, lambda s: max(0, min(s / 90, (300 - s) / 210)))", 1, 300, 0.01),
        ("OneCycleLR(optimizer, 0.2, 300, cycle_momentum=False)", 1, 300, 0.2),
        ("CosineAnnealingLR(optimizer, 10, eta_min=1e-4)", 30, 300, 0.01),
        (
            "SequentialLR(optimizer, [LinearLR(optimizer), PolynomialLR(optimizer, 5)], [5])",
            30,
            300,
            0.01,
        ),
        ("StepLR(optimizer, 1, 0.7)", 30, None, 0.01),
    ],
    ids=["linear", "one cycle", "cosine by epoch", "sequence by epoch", "stairs"],
)
@pytest.mark.slow
def test_a_scheduler_tells_the_length_and_the_peak(scheduler, every, steps, peak):
    last = f"if (step + 1) % {every} == 0: scheduler.step()"
    write_loop(steps=300, before=SCHEDULERS + scheduler, last=last)
    facts = facts_of()
    assert (facts.steps if facts.steps_from == "its scheduler" else None) == steps
    assert facts.own_rate == pytest.approx(peak)
    assert facts.decays and facts.steps_taken <= 31


@pytest.mark.parametrize("share", ["(step + 1) / 150", "(step // 50 + 1) / 4"])
@pytest.mark.slow
def test_a_long_warm_up_by_hand_hides_neither_the_rate_nor_its_harm(share):
    write_loop(steps=400, first=f"optimizer.param_groups[0]['lr'] = 0.01 * min(1, {share})")
    with launcher_of(steps=400) as launcher:
        facts = survey(launcher, {})
        [good], [too_high] = (scored(launcher, facts, rate, 30) for rate in (0.3, 3.0))
    assert facts.own_rate == 0.01
    assert good.valid["mean"]["loss"] < 0.1
    assert too_high.fault or too_high.valid["mean"]["loss"] > 100


@pytest.mark.slow
def test_a_trial_is_scored_on_the_mean_of_its_weights_and_then_goes_on():
    """The plain loop here is the script's, with the mean put in place by hand."""
    write_loop(
        rate=0.1, first="print('weight', *weight.tolist())", last="print('loss', loss.item())"
    )
    with launcher_of() as launcher:
        first, second = scored(launcher, replace(survey(launcher, {}), decays=True), 0.1, 40, 80)
    lines = [line.split() for line in by_hand("train.py").splitlines()]
    weights = torch.tensor([[*map(float, line[1:])] for line in lines if line[0] == "weight"])
    torch.manual_seed(0)
    targets = torch.stack([1 + 0.1 * torch.randn(4) for _ in range(40)])[32:]
    losses = (weights[16:33].mean(0) - targets).square() @ torch.tensor([1, 0.3, 0.03, 0.01])
    assert first.batch_losses["mean"] == pytest.approx(losses.tolist(), rel=1e-4)
    assert second.valid["mean"]["loss"] < first.valid["mean"]["loss"]


@pytest.mark.slow
def test_the_metric_is_the_scripts_score_of_the_mean_weights():
    """A progress bar repeats the last score, and the script validates after steps 1, 21, 41..."""
    score = "if step % 20 == 0: score = float((weight.detach() - 1).abs().sum())"
    write_loop(
        rate=0.1,
        last=f"{score}\n    print(f'\\rval={{score:.5f}}]', end='' if step % 20 else '\\n')",
    )
    write_loop(rate=0.1, last=f"{score}; print(f'val={{score:.5f}},')", name="plain.py")
    with launcher_of("python", "plain.py", metric=r"val=(\S+)") as launcher:
        facts = replace(survey(launcher, {}), decays=True)
        [result] = scored(launcher, facts, 0.1, 2 * facts.metric_every)
    with launcher_of(metric=r"val=(\S+)") as launcher:
        [in_a_bar] = scored(launcher, facts, 0.1, 2 * facts.metric_every)
    assert (facts.metric_every, facts.start_metric) == (21, 4.0)
    raw = [float(line[4:-1]) for line in by_hand("plain.py").splitlines()]
    assert raw[2] < result.valid["mean"]["metric"] < raw[1]
    assert in_a_bar.valid == result.valid


@pytest.mark.parametrize(
    "seed",
    [
        "",
        "torch.manual_seed(time.time_ns() % 2**32)",
        "import random; torch.default_generator.manual_seed(random.randrange(2**32))",
        "import numpy; drawn = int(numpy.random.default_rng().integers(2**32))\n"
        "torch.default_generator.manual_seed(drawn)",
    ],
    ids=["none", "clock", "python", "numpy"],
)
@pytest.mark.slow
def test_trials_start_alike_however_the_script_seeds(seed):
    write_loop(seed=f"{seed}\nif not {bool(seed)}: torch.seed()")
    with launcher_of() as launcher:
        facts = survey(launcher, {})
        losses = losses_of_a_trial(launcher, 3, factor=1e-9, seeds=facts.seeds)
    assert losses == list(facts.start_losses[:3])


def test_the_sources_are_the_files_of_the_scripts_code_and_settings():
    for name in ("helper.py", "config.yaml", "unused.yaml", "data.txt"):
        Path(name).touch()
    write_loop(before="import helper; open('config.yaml'); open('data.txt')")
    assert {"config.yaml", "helper.py", "train.py"} == {
        n for n in facts_of().sources if "/" not in n
    }


def test_trials_that_cannot_be_made_alike_are_refused():
    write_loop(seed="torch.default_generator.manual_seed(int.from_bytes(os.urandom(4)))")
    with launcher_of() as launcher, pytest.raises(InputError, match="do not start alike"):
        scored(launcher, survey(launcher, {}), 0.1, 20)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("val loss 0.25, lr 3", 0.25),
        ("val loss tensor(2.5e-03,", 0.0025),
        ("val loss np.float32(-1.5)", -1.5),
        ("\x1b[1mval loss\x1b[0m 95%", 95),
        ("val loss '1.'}\r\n", 1),
        ("val loss inf", math.inf),
    ],
)
def test_a_score_is_read_as_scripts_print_it(text, number):
    Path("output").write_bytes(b"\xff val loss n/a\n" + text.encode())
    assert TrialOutput(Path("output"), r"val loss (\S+)").new_scores(has_ended=True) == [number]


def test_a_step_that_gradscaler_skips_still_counts():
    before = """
        scaler = torch.amp.GradScaler("cpu")
        for step in range(10):
            optimizer.zero_grad()
            scaler.scale(weight.sum() + 1).backward()
            weight.grad *= math.inf if step in (0, 2) else 1
            scaler.step(optimizer)
            scaler.update()
    """
    write_loop(rate=1.0, before=before)
    with launcher_of() as launcher:
        assert losses_of_a_trial(launcher, 4, factor=1) == [1, -3, -3, -7]


def test_trials_that_run_out_of_memory_only_lose():
    write_loop(rate=0.1, first="if step == 15: raise torch.OutOfMemoryError('CUDA out of memory')")
    with launcher_of() as launcher, closing(ScriptExecutor(launcher, survey(launcher, {}))) as runs:
        runs.place([Branch(id, None, {"lr": 0.1 + id / 10}) for id in (0, 1)], None)
        request = TrainRequest((0, 1), 30, ("mean",))
        while not all(position.done for position in runs.train(request, 1).values()):
            pass
    assert [(each.step, bool(each.fault)) for each in runs.score(request)] == [(15, True)] * 2
