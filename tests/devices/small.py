"""Tasks of a few steps, since the pretend device makes each operation slow."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from lrsearch.store.reader import StoredRun
from tests import tiny
from tests.training.plain import sgd, task_of


def fixed(task, **settings):
    return tiny.search(task, **{"strategy": "fixed", "epochs": 1} | settings)


def choice(result, name):
    return StoredRun.read(result.folder).info.choices[name]


def binary_task(lr=0.1):
    """Its loss is refused under autocast, and asserts on the device if it is given NaN."""

    def step(model, batch):
        return functional.binary_cross_entropy(model(batch[0]).sigmoid()[:, 0], batch[1] / 2)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 1))
    return task_of(model, sgd(model, lr), None, step=step)


def sampling_task():
    """A branch that diverges fails an assertion on the device."""

    def step(model, batch):
        scores = model(batch[0])
        torch.multinomial((scores * scores).softmax(1), 1)
        return functional.cross_entropy(scores, batch[1])

    return task_of(loss=None, step=step)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, num_layers=2, dropout=0.2), nn.Linear(4, 3)

    def forward(self, sequences):
        return self.head(self.lstm(sequences)[1][0][-1])


def sequence_task():
    def packed(x):
        rows = [row.view(4, 2)[: 2 + index % 3] for index, row in enumerate(x)]
        return pack_sequence(rows, enforce_sorted=False)

    torch.manual_seed(0)
    batches = [(packed(x), y) for x, y in tiny.batches(16, 4, 0)]
    return task_of(Reader(), train=batches, valid=batches[:1])


def lstm_error_in_bf16():
    """How far an LSTM ends from fp32, as a share of its movement, if gradients are below fp16's."""

    def step(model, batch):
        return functional.cross_entropy(model(batch[0])[0], batch[1]) / 1e8

    def moved(precision):
        torch.manual_seed(0)
        model = nn.LSTM(8, 3)
        result = fixed(task_of(model, sgd(model, 1e7), None, step=step), precision=precision)
        return result.state_dict("latest")["weight_ih_l0"] - model.weight_ih_l0.detach()

    wanted = moved("fp32")
    return (moved("bf16") - wanted).norm() / wanted.norm()


def segmentation_task(classes=5, side=8):
    torch.manual_seed(0)
    masks = torch.randint(classes + 1, (4, 2, side, side))
    masks[masks == classes] = 255
    batches = list(zip(torch.randn(4, 2, 3, side, side), masks, strict=True))
    model, loss = nn.Conv2d(3, classes, 1), nn.CrossEntropyLoss(ignore_index=255)
    return task_of(model, loss=loss, train=batches, valid=batches[:1])
