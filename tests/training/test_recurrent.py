import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lrsearch.training.device.recurrent import ready_for_cudnn


class Subclass(nn.GRU):
    def __init__(self, *sizes, num_layers, dropout):
        super().__init__(*sizes, num_layers, dropout=dropout)


KINDS = {
    "subclass": Subclass,
    "lstm": partial(nn.LSTM, bidirectional=True, batch_first=True),
    "projected": partial(nn.LSTM, proj_size=2, bias=False),
    "gru": nn.GRU,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[0], pack_sequence])
@pytest.mark.parametrize("kind", KINDS)
def test_layer_by_layer_gives_what_torch_gives(kind, form):
    whole, x = KINDS[kind](3, 4, num_layers=3, dropout=0.4), form(torch.randn(1, 5, 3))
    ready_for_cudnn(split := copy.deepcopy(whole))
    assert "forward" in vars(split) and split.state_dict().keys() == whole.state_dict().keys()
    split = copy.deepcopy(split)

    def outcome(rnn, training):
        torch.manual_seed(0)
        output, state = rnn.train(training)(x, rnn(x)[1])
        total = (output if torch.is_tensor(output) else output.data).sum()
        return output, state, torch.autograd.grad(total, list(rnn.parameters()))

    for training in (True, False):
        torch.testing.assert_close(outcome(split, training), outcome(whole, training))


def test_computed_weights_are_left_to_torch():
    rnn = nn.utils.parametrizations.weight_norm(nn.GRU(3, 4, 2, dropout=0.4), "weight_hh_l0")
    ready_for_cudnn(rnn)
    assert "forward" not in vars(rnn)
