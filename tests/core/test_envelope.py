import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from lrsearch.core.envelope import Envelope
from lrsearch.core.spreadsheet import inert


@pytest.mark.parametrize(
    ("envelope", "reference"),
    [
        (Envelope("linear", final=0.1), lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 40)),
        (Envelope("polynomial", power=2), lambda o: lr_scheduler.PolynomialLR(o, 40, 2)),
        (Envelope("cosine", final=0.2), lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 0.2)),
        (Envelope("cosine", cycles=4), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10)),
        (Envelope("step", milestones=(0.25, 0.5)), lambda o: lr_scheduler.MultiStepLR(o, [10, 20])),
    ],
)
def test_shapes_agree_with_torchs_schedulers(envelope, reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = reference(optimizer)
    for step in range(40):
        assert envelope.at(step, 40) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_warm_up_stable_decay():
    factors = [Envelope("wsd", warmup=0.2, decay=0.4).at(step, 10) for step in range(10)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@given(
    st.sampled_from(["constant", "linear", "cosine", "polynomial", "wsd"]),
    st.floats(0, 0.99),
    st.integers(1, 200),
)
def test_no_step_is_wasted_or_above_the_peak(shape, warmup, total):
    assert all(0 < Envelope(shape, warmup).at(step, total) <= 1 for step in range(total))


def test_formulas_become_text_and_numbers_stay():
    assert [inert(t) for t in ("=1+1", " @x", "-1e-3", "dog")] == ["'=1+1", "' @x", "-1e-3", "dog"]
