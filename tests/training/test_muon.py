import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lrsearch
from lrsearch.training.optimizers.muon import Muon, muon_groups

# Small, square, wide and tall ones, so that both iterations run, alone and in batches.
SHAPES = [(8, 8), (8, 24), (40, 8), (72, 72), (72, 72), (72, 80), (80, 72), (72, 200), (1, 5)]


def parameters(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def changes(optimizer, steps=3, seed=1):
    """How far some steps on random gradients move each parameter."""
    own = [p for group in optimizer.param_groups for p in group["params"]]
    before, generator = [p.detach().clone() for p in own], torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for parameter in own:
            gradient = torch.randn(parameter.numel(), generator=generator).view(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        optimizer.step()
    return [p.detach() - start for p, start in zip(own, before, strict=True)]


def muon(own, **options):
    return Muon([{"params": own, "muon": True}], **options)


def by_svd(gradient):
    """The first update for a rate of 1, from the quintic applied to each singular value."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(gradient.shape) ** 0.5 * (left * values) @ right


def test_matrices_move_as_under_torchs_muon():
    options = {"lr": 0.02, "weight_decay": 0.3, "momentum": 0.8}
    theirs = torch.optim.Muon(parameters(SHAPES), adjust_lr_fn="match_rms_adamw", **options)
    ours = muon(parameters(SHAPES), **options)
    for own, expected in zip(changes(ours), changes(theirs), strict=True):
        assert (own - expected).norm() < 0.04 * expected.norm()  # torch's computes in bfloat16


@pytest.mark.parametrize("fused", [True, False])
def test_the_rest_moves_exactly_as_under_adamw(fused):
    shapes = [(), (5,), (4, 6), (3, 2, 3, 3)]
    options = {"lr": 0.02, "weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3, "fused": fused}
    ours = Muon([{"params": parameters(shapes), "muon": False}], **options)
    theirs = torch.optim.AdamW(parameters(shapes), **options)
    torch.testing.assert_close(changes(ours), changes(theirs), rtol=0, atol=0)


@settings(max_examples=20)
@given(
    shapes=st.lists(st.tuples(*[st.sampled_from([1, 7, 66, 90, 150])] * 2), min_size=1, max_size=4),
    rank=st.sampled_from([1, 5, 200]),
    scale=st.sampled_from([1e-4, 1.0, 1e6]),
)
def test_the_update_is_right_for_any_shapes_rank_and_scale(shapes, rank, scale):
    generator = torch.Generator().manual_seed(0)
    own = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for parameter in own:
        left, right = (torch.randn(side, rank, generator=generator) for side in parameter.shape)
        parameter.grad = scale * left @ right.T
    muon(own, lr=1.0).step()
    for parameter in own:
        expected = -by_svd(parameter.grad)
        assert (parameter - expected).norm() < 2e-3 * expected.norm()


def test_the_update_is_about_as_large_as_adamws():
    shapes = [(64, 256), (32, 16, 3, 3)]
    adamw = torch.optim.AdamW(parameters(shapes), weight_decay=0)
    ours = muon(parameters(shapes), weight_decay=0)
    for optimizer in (adamw, ours):
        changes(optimizer, steps=30, seed=2)
    for own, theirs in zip(changes(ours, steps=1), changes(adamw, steps=1), strict=True):
        assert 0.5 < own.norm() / theirs.norm() < 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_kernel_moves_as_its_flattened_matrix(layout):
    (matrix,) = parameters([(6, 36)])
    kernel = nn.Parameter(matrix.detach().view(6, 4, 3, 3).clone(memory_format=layout))
    (own,), (expected,) = changes(muon([kernel], lr=0.1)), changes(muon([matrix], lr=0.1))
    torch.testing.assert_close(own.flatten(1), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions(dtype):
    own = changes(muon(parameters(SHAPES, dtype), lr=1.0))
    for change, expected in zip(own, changes(muon(parameters(SHAPES), lr=1.0)), strict=True):
        assert change.dtype == dtype
        assert (change - expected).norm() < 0.05 * expected.norm()


def test_a_zero_gradient_only_decays_and_a_missing_one_does_nothing():
    zero, missing = own = parameters([(4, 4), (4, 4)])
    before = copy.deepcopy(own)
    zero.grad = torch.zeros(4, 4)
    muon(own, lr=0.5, weight_decay=0.5).step()
    assert torch.equal(zero, 0.75 * before[0])
    assert torch.equal(missing, before[1])


def test_a_loaded_state_goes_on_bit_for_bit():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    first = Muon(muon_groups(model), lr=0.1)
    changes(first)
    second = Muon(muon_groups(copy.deepcopy(model)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(changes(second, seed=2), changes(first, seed=2), rtol=0, atol=0)


def muon_names(model):
    groups = muon_groups(model)
    grouped = [id(p) for group in groups for p in group["params"]]
    assert sorted(grouped) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    chosen = {p for group in groups if group["muon"] for p in group["params"]}
    return {name for name, p in model.named_parameters() if p in chosen}


def test_only_hidden_matrices_and_kernels_go_to_muon():
    layers = {
        "words": nn.Embedding(9, 4),
        "conv": nn.Conv2d(4, 4, 3),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4),
        "norm": nn.LayerNorm((4, 4)),
        "attention": nn.MultiheadAttention(4, 2),
        "gru": nn.GRU(4, 4),
        "frozen": nn.Linear(4, 4).requires_grad_(False),
        "tied": nn.Linear(4, 9),
        "head": nn.Linear(4, 1),
        "places": nn.Embedding(9, 4),
    }
    model = nn.ModuleDict(layers)
    model.tied.weight = model.words.weight
    model.class_token = nn.Parameter(torch.zeros(2, 4))
    assert muon_names(model) == {
        "conv.weight",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "gru.weight_ih_l0",
        "gru.weight_hh_l0",
    }


def test_a_model_without_hidden_matrices_gets_adamw_alone():
    assert [group["muon"] for group in muon_groups(nn.Linear(3, 2))] == [False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Muon(parameters([(2, 2)])), "muon_groups"),
        (lambda: muon(parameters([(2,)])), "vectors"),
        (lambda: muon(parameters([(2, 2)]), lr=-1), "lr must"),
        (lambda: muon(parameters([(2, 2)]), betas=(0.9, 1)), "beta2 must"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_sparse_gradients_are_refused():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        Muon(muon_groups(table)).step()


def test_a_search_trains_with_it(tmp_path):
    torch.manual_seed(0)
    batches = [(x, x[:, :1] * x[:, 1:]) for x in torch.randn(20, 32, 2)]
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 1))
    objects = model, Muon(muon_groups(model), lr=0.03), nn.MSELoss(), batches[:16], batches[16:]
    result = lrsearch.search(*objects, epochs=6, output=tmp_path, quiet=True, device="cpu")
    assert result.summary["best_value"] < 0.2  # predicting 0 gives about 1
    assert [group["muon"] for group in result.optimizer.param_groups] == [True, False]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    on_gpu = [nn.Parameter(p.detach().cuda()) for p in parameters(SHAPES)]
    for own, expected in zip(changes(muon(on_gpu)), changes(muon(parameters(SHAPES))), strict=True):
        assert (own.cpu() - expected).norm() < 0.05 * expected.norm()
