"""Every entry of a batch that `forward` can take reaches it, and the others are named."""

import pytest
import torch
from torch import nn

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.training import plain
from tests.training.plain import task_of, unforked


class Optional(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 3)

    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class Required(Optional):
    def forward(self, x, mask):
        return super().forward(x, mask)


class Keywords(Optional):
    def forward(self, x, **rest):
        return super().forward(x, rest.get("mask"))


class TakesTheDict(Optional):
    def forward(self, batch):
        return super().forward(batch["x"], batch["mask"])


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = Optional()

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def trained(kind, shape):
    data = [shape(x, x > 0, y) for x, y in plain.TRAIN]
    return list(unforked(task_of(kind(), train=data, valid=data), epochs=1).state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "unused"),
    [
        (Optional, lambda x, m, y: {"image": x, "mask": m, "label": y}, None),
        (Optional, lambda x, m, y: {"tokens": x, "mask": m, "label": y}, None),
        (Optional, lambda x, m, y: ({"x": x, "mask": m, "id": 1}, y), "batch[0]['id']"),
        (Optional, lambda x, m, y: ((x, m), y), None),
        (Optional, lambda x, m, y: (x, y, {"mask": m}), None),
        (Required, lambda x, m, y: (x, m, y), None),
        (Optional, lambda x, m, y: {"x": x, "mask": m, "y": y, "row": y}, "batch['row']"),
        (Keywords, lambda x, m, y: {"x": x, "mask": m, "y": y}, None),
        (TakesTheDict, lambda x, m, y: {"x": x, "mask": m, "y": y}, None),
        (Wrapper, lambda x, m, y: {"image": x, "mask": m, "y": y, "path": "a"}, "batch['path']"),
        (Wrapper, lambda x, m, y: ((x, m), y), None),
    ],
)
def test_a_mask_reaches_the_model(kind, shape, unused, caplog):
    task = task_of(Optional(), train=[(x * (x > 0), y) for x, y in plain.TRAIN])
    assert all(map(torch.equal, trained(kind, shape), plain.train(task, epochs=1).values()))
    told = [record.message for record in caplog.records if "is not given" in record.message]
    assert [message.split(". If")[0] for message in told] == [
        f"The model is not given {unused}"
    ] * bool(unused)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (lambda x, m, y: {"x": x, "padding": m, "y": y}, r"batch\['padding'\] is for.*as mask"),
        (lambda x, m, y: (x, y, m), r"batch\[2\] is for"),
        (lambda x, m, y: (x, m, y), r"batch\[2\] is for: the loss would get batch\[1\]"),
        (lambda x, m, y: {"x": x, "target": m, "label": y}, "either could be the target"),
    ],
)
def test_a_batch_that_can_be_read_in_two_ways_is_refused(shape, message):
    with pytest.raises(InputError, match=f"{message}.*step="):
        trained(Optional, shape)


def test_what_is_marked_as_extra_is_not_taken_for_a_lost_input():
    wanted = plain.train(task_of(Optional()), epochs=1).values()
    found = trained(Optional, lambda x, m, y: {"x": x, "y": y, "extras": m})
    assert all(map(torch.equal, found, wanted))


def test_an_optional_target_is_left_out_only_if_it_changes_no_prediction():
    class OwnLoss(Optional):
        def forward(self, x, labels=None):
            scores = super().forward(x)
            return (
                scores if labels is None else (nn.functional.cross_entropy(scores, labels), scores)
            )

    class Margin(Optional):
        def forward(self, x, labels=None):
            return super().forward(x) - (0 if labels is None else nn.functional.one_hot(labels, 3))

    wanted = plain.train(task_of(OwnLoss()), epochs=1).values()
    assert all(map(torch.equal, trained(OwnLoss, lambda x, m, y: (x, y)), wanted))
    with pytest.raises(InputError, match=r"optional argument labels.*step="):
        trained(Margin, lambda x, m, y: (x, y))


def test_a_missing_argument_points_to_step():
    with pytest.raises(InputError, match=r"does not fit the model.*'mask'.*step="):
        trained(Required, lambda x, m, y: {"x": x, "padding": m, "y": y})


def test_a_study_names_its_steps(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch.nn.functional import cross_entropy\n"
        "def noisy(model, batch): return cross_entropy(model(batch[0].flip(0)), batch[1])\n"
        "def constant(model, batch, value): return 0 * model(batch[0]).sum() + value\n"
    )
    steps = "step: own.py:noisy\neval_step: {name: own.py:constant, value: 7}\n"
    (tmp_path / "study.yaml").write_text(
        f"task: tests.tiny:make_task\nepochs: 1\nsearch: fixed\n{steps}"
    )
    assert tiny.command("run", tmp_path / "study.yaml", "--output", "run").code == 0
    assert lrsearch.test("run", split="valid") == {"valid_loss": 7}
    assert lrsearch.load("run").history.train_loss[0] > 1
