"""What is checked inside torchrun. Starting one is slow, so one runs it all and writes verdicts.

A scenario runs on both ranks, as a user's script does.
"""

import json
import os
import signal
import sys
import traceback
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torchmetrics
from PIL import Image
from timm.layers import BatchNormAct2d
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import lrsearch
from lrsearch.api.launching import result_of, start
from lrsearch.config.source import StudySource
from lrsearch.engine.launch import Launch, launch
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.rank_executor import RankExecutor, RankRunner
from lrsearch.execution.ranks.rank_replica import RankReplica
from tests.devices.pretend import pretend_gpu
from tests.devices.small import sampling_task
from tests.execution.contract import CLAUSES, Subject
from tests.execution.stage import prepared, source_for
from tests.tiny import batches, command, make_task, points, same_weights, valid_loss

RANK = int(os.environ.get("RANK", 0))
TOLERANCE = 2e-5
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def short(task, settings):
    """Two rounds of two branches. A setting of None has its default."""
    settings = {"epochs": 2, "gammas": [0.5, 1]} | settings
    return source_for(task, **{key: value for key, value in settings.items() if value is not None})


def together(task, output="together", **settings):
    return start(short(task, settings), Path(output), quiet=True)


def alone(task, **settings):
    """The same search in this process only."""
    return in_one_process(short(task, settings))


def in_one_process(source):
    """Both ranks get the same result of a search together, so one of them compares it."""
    return None if RANK else result_of(launch(Launch(source, Path("alone"), quiet=True)), source)


def assert_agree(one, other, tolerance=TOLERANCE):
    if other is None:
        return
    assert list(one.history.state) == list(other.history.state)
    numbers = [each.history.select_dtypes("number").astype(float) for each in (one, other)]
    assert list(numbers[0]) == list(numbers[1])
    pairs = [(torch.tensor(numbers[0].values), torch.tensor(numbers[1].values))]
    for pair in [*pairs, (one.state_dict("latest"), other.state_dict("latest"))]:
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_as_alone(task, **settings):
    assert_agree(together(task, **settings), alone(task, **settings))


@scenario
def search_gives_every_rank_the_result():
    task = make_task(norm=True, dropout=0.1)
    nn.init.normal_(task.model[0].weight, std=0.1 * (1 + RANK))
    objects = task.model, task.optimizer, task.loss, task.train_loader, task.valid_loader
    for _ in ("new", "finished"):
        result = lrsearch.search(*objects, epochs=3, output="run", quiet=True)
        assert valid_loss(result.model, task) == pytest.approx(result.summary["best_value"], 1e-5)
    assert list(Path().iterdir()) == [Path("run")]


@scenario
def the_command_prints_and_writes_once():
    study = {"task": "tests.tiny:make_task", "epochs": 1, "search": "greedy", "stack": False}
    Path(f"{RANK}.yaml").write_text(json.dumps(study | {"name": "study"}))
    printed = command("run", f"{RANK}.yaml", "--fresh")
    if RANK:
        assert (printed.code, printed.out, printed.err) == (0, "", "")
        return
    assert printed.code == 0 and printed.out.count("finished") == printed.err.count("Round 1") == 1
    [folder] = Path("runs").iterdir()
    assert_agree(lrsearch.load(folder), in_one_process(StudySource(study, Path())))


@scenario
def uneven_and_tiny_batches_are_weighted_exactly():
    train = [*batches(45, 15, 0), *batches(4, 3, 2), *batches(5, 5, 3)]  # 3 and 1 are not divided
    task = replace(make_task(), train_loader=train, valid_loader=batches(37, 8, 1))
    assert_as_alone(task, accumulate=2, metrics=["accuracy", "auroc", "f1"])


@scenario
def a_rank_may_have_no_validation_batch():
    assert_as_alone(replace(make_task(), valid_loader=batches(9, 9, 1)), metrics=["accuracy"])


@scenario
def metrics_without_a_reduction_are_merged():
    def pair(predictions, targets):
        return predictions[:, 0], targets.float()

    assert_as_alone(make_task(postprocess=pair), metrics=[torchmetrics.PearsonCorrCoef()])


@scenario
def a_share_may_have_no_weight():
    def step(model, batch):
        x, y, mask = batch
        losses = nn.functional.cross_entropy(model[2:](model[:2](x)), y, reduction="none")
        return {"loss": (losses * mask).sum() / mask.sum(), "weight": mask.sum()}

    def masked(pairs):
        return [(x, y, torch.arange(len(x)) < 3 + 2 * i) for i, (x, y) in enumerate(pairs)]

    loaders = {
        "train_loader": masked(batches(96, 16, 0)),
        "valid_loader": masked(batches(48, 16, 1)),
    }
    assert_as_alone(replace(make_task(), loss=None, step=step, **loaders))


@scenario
def ignored_targets_class_weights_and_function_metrics_count_over_all_ranks():
    def median(predictions, targets):
        return predictions[:, 0].median()

    data = [(x, y.where(y > 0, -100)) for x, y in batches(70, 16, 0)]
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 0.2, 5.0]))
    task = replace(make_task(), loss=loss, train_loader=data, valid_loader=data)
    assert_as_alone(task, metrics=[median])


@scenario
def a_summed_loss_is_summed():
    assert_as_alone(replace(make_task(lr=0.003), loss=nn.CrossEntropyLoss(reduction="sum")))


@scenario
def sync_batchnorm_agrees_with_one_process():
    task = make_task(norm=True)
    assert_agree(together(task, sync_batchnorm=True), alone(task), tolerance=2e-4)


@scenario
def sync_batchnorm_keeps_timms_activation_and_leaves_frozen_norms_frozen():
    torch.manual_seed(0)
    norms = BatchNormAct2d(4), nn.BatchNorm2d(4).eval()
    layers = nn.Linear(8, 16), nn.Unflatten(1, (4, 2, 2)), *norms, nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers)
    task = replace(make_task(), model=model, optimizer=torch.optim.SGD(model.parameters(), 0.05))
    result = together(task, sync_batchnorm=True, epochs=1)
    assert_agree(result, alone(task, epochs=1), tolerance=2e-4)
    assert not result.state_dict()["3.running_mean"].any()


@scenario
def a_step_has_one_check_and_accumulating_sends_no_gradients():
    counts, step = Counter(), RankReplica.train_step

    def count_reduction(_, bucket):
        counts["reductions"] += 1
        return allreduce_hook(None, bucket)

    def parallel(*arguments, **options):
        made = DistributedDataParallel(*arguments, **options)
        made.register_comm_hook(None, count_reduction)
        return made

    def counted_step(self, *arguments):
        with patch.object(ProcessGroup, "check", autospec=True) as check:
            check.side_effect = own_check
            step(self, *arguments)
        counts["checks"] = check.call_count

    own_check = ProcessGroup.check
    with (
        patch("lrsearch.execution.ranks.rank_replica.DistributedDataParallel", parallel),
        patch.object(RankReplica, "train_step", counted_step),
    ):
        together(
            make_task(), strategy="fixed", gammas=None, epochs=1, accumulate=4, metrics=["accuracy"]
        )
    assert counts == {"reductions": 3, "checks": 1}


@scenario
def a_snapshot_holds_the_gradients_that_all_ranks_have_accumulated():
    settings = {"max_live": 1, "strategy": "lookahead", "epochs": 4, "gammas": None}
    assert_as_alone(make_task(), accumulate=5, max_lr=1, **settings)  # more would amplify rounding


class Counted(Dataset):
    def __init__(self, count, seed):
        self.x, self.y = points(count, seed)
        self.loaded = 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loaded += 1
        return self.x[index], self.y[index]


@scenario
def each_rank_loads_its_share():
    train, valid = Counted(323, 0), Counted(640, 1)
    loaders = DataLoader(train, 16, shuffle=True), DataLoader(valid, 16)
    task = replace(make_task(), train_loader=loaders[0], valid_loader=loaders[1])
    result = together(task, epochs=3)
    # Before training, each set is read whole once, for the sums that a resume compares.
    assert train.loaded - len(train) < 0.6 * 3 * len(train)
    assert valid.loaded - len(valid) < 0.65 * len(valid)
    assert_agree(result, alone(task, epochs=3))


@scenario
def image_files_are_shared_out():
    for number in range(46):
        (folder := Path(f"photos-{RANK}", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (5 * number, 200 * (number % 2), 0)).save(folder / f"{number}.png")
    data = {"name": "image_folder", "path": f"photos-{RANK}", "batch_size": 5, "workers": 1}
    study = {"data": data | {"size": 8, "transforms": []}, "model": "mlp", "epochs": 2}
    source = StudySource(study | {"search": "greedy", "stack": False}, Path.cwd())
    assert_agree(start(source, Path("together"), quiet=True), in_one_process(source), 1e-3)


@scenario
def each_variants_own_batches_are_divided():
    space = {"data.batch_size": [30, 8], "model.hidden": [[2], [8]]}
    study = {"data": {"name": "digits", "limit": 120}, "model": "mlp", "epochs": 2}
    source = StudySource(
        study | {"search": {"space": space, "bracket": False, "budget": 3}}, Path()
    )
    assert_agree(start(source, Path("together"), quiet=True), in_one_process(source), 1e-3)


@scenario
def a_distributed_sampler_is_taken_as_it_is():
    train, valid = TensorDataset(*points(192, 0)), TensorDataset(*points(75, 1))
    loaders = [
        DataLoader(data, 8, sampler=DistributedSampler(data, 2, RANK, shuffle=False))
        for data in (train, valid)
    ]
    task = replace(make_task(), train_loader=loaders[0], valid_loader=loaders[1])
    whole = replace(task, train_loader=DataLoader(train, 16), valid_loader=DataLoader(valid, 8))
    assert_agree(together(task), alone(whole))
    with pytest.raises(lrsearch.InputError, match="leave out its DistributedSampler"):
        together(replace(task, test_loader=loaders[1]), "tested")


@scenario
def unused_parameters_must_be_declared():
    task = make_task()
    task.model.spare = nn.Parameter(torch.ones(1))
    with pytest.raises(lrsearch.InputError, match="set find_unused_parameters"):
        together(task, "undeclared")
    assert_as_alone(task, find_unused_parameters=True)


class Unfreeze(lrsearch.Callback):
    def on_epoch_start(self, state):
        state.model[0].requires_grad_(state.epoch > 1)


@scenario
def a_callback_may_unfreeze_parameters():
    assert_as_alone(make_task(callbacks=[Unfreeze()]))


class EditsAndUnfreezes(lrsearch.Callback):
    def on_epoch_end(self, state):
        state.model[0].bias.data.mul_(0.5)
        state.model[0].weight.requires_grad_(True)


@scenario
def a_callback_may_change_shared_frozen_weights():
    task = make_task(callbacks=[EditsAndUnfreezes()])
    task.model[0].requires_grad_(False)
    assert_as_alone(task)


@scenario
def all_ranks_keep_the_plan_of_the_one_with_the_least_memory():
    made, new_replica = [], RankRunner._new_replica
    with (
        patch("lrsearch.training.checks.footprint.free_on_host", lambda: 2**40 * (1 - RANK)),
        patch.object(RankRunner, "_new_replica", lambda *a: made.append(1) or new_replica(*a)),
    ):
        result = together(make_task())
    assert len(made) == 1
    assert_agree(result, alone(make_task()))


class Mishap(lrsearch.Callback):
    def __init__(self, event, act):
        self.plan = lambda now, state: now == event and state.step == 12 and act()

    def on_batch_start(self, state):
        self.plan("training", state)

    def on_eval_batch_end(self, state):
        self.plan("validation", state)


@scenario
def an_error_on_one_rank_is_raised_on_all_and_the_run_resumes():
    def fail():
        if RANK == 1:
            raise KeyError("only here")

    for event in ("validation", "training"):
        with pytest.raises(KeyError, match="only here") as caught:
            together(make_task(callbacks=[Mishap(event, fail)]))
        assert "in fail" in "".join(traceback.format_exception(caught.value))
        assert lrsearch.load("together").summary["status"] == "failed"
    assert_as_alone(make_task(callbacks=[Mishap("never", fail)]))


@scenario
def a_signal_interrupts_all_ranks_and_the_run_resumes():
    task = make_task(callbacks=[Mishap("training", lambda: signal.raise_signal(signal.SIGTERM))])
    with pytest.raises(lrsearch.Interrupted) as caught:
        together(task, gammas=[1])
    assert caught.value.result.summary["status"] == "interrupted"
    calm = make_task(callbacks=[Mishap("never", None)])
    resumed, unbroken = together(calm, gammas=[1]), together(calm, "unbroken", gammas=[1])
    assert same_weights(resumed.state_dict("latest"), unbroken.state_dict("latest"))


@scenario
def a_loss_that_overflows_on_one_rank_ends_the_branch_on_all():
    class Poison(lrsearch.Callback):
        def on_batch_start(self, state):
            if RANK == 1 and state.branch == 0:
                state.batch[0].fill_(torch.inf)

    history = together(make_task(callbacks=[Poison()])).history
    assert list(history[history.state == "diverged"].branch) == [0]


@scenario
def a_resume_does_not_play_the_branch_that_killed_the_devices():
    def run():
        new_group = torch.distributed.new_group
        on_gloo = patch("torch.distributed.new_group", lambda backend, **k: new_group(**k))
        with on_gloo, pretend_gpu():
            return together(
                sampling_task(), epochs=1, gammas=None, planned_lrs=[[0.1, 1e30]], device="cuda"
            )

    with pytest.raises(lrsearch.RunError, match=r"running branch \d \(lr 1e\+30\)"):
        run()
    assert list(run().history.query("state == 'failed'").lr) == [1e30]


@scenario
def refusals_reach_every_rank():
    with pytest.raises(lrsearch.InputError, match="workers: cannot be used under torchrun"):
        together(make_task(), workers=2)
    with pytest.raises(lrsearch.InputError, match="epochs"):
        together(make_task(), epochs=0)
    with pytest.raises(lrsearch.InputError, match="Rank 1 has another task"):
        together(replace(make_task(), train_loader=batches(64, 16, RANK)))
    with pytest.raises(lrsearch.InputError, match="gave no batch"):
        together(replace(make_task(), train_loader=batches(64, 16, 0)[: 4 - 4 * RANK]), "empty")


def check_contract(team, clause):
    @contextmanager
    def opened(task=None, **settings):
        team.broadcast((task, settings))
        with (
            prepared(task, **settings) as run,
            closing(RankExecutor(run.job, run.batch_source, team)) as it,
        ):
            yield it

    if team.leads:
        try:
            clause(Subject(opened, TOLERANCE))
        finally:
            team.broadcast(None)
        return
    while order := team.broadcast():
        with prepared(order[0], **order[1]) as run:
            RankExecutor(run.job, run.batch_source, team).serve()


def main():
    team, home, verdicts = ProcessGroup(timeout=60), Path.cwd(), {}
    for name in sys.argv[1:] or [*CLAUSES, *SCENARIOS]:
        (home / name).mkdir(exist_ok=True)
        os.chdir(home / name)
        try:
            SCENARIOS[name]() if name in SCENARIOS else check_contract(team, CLAUSES[name])
            fault = ""
        except BaseException:
            fault = f"on rank {RANK}: {traceback.format_exc()}"
        verdicts[name] = "".join(team.gather(fault)) or "passed"
        if team.leads:
            (home / "verdicts.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main()
