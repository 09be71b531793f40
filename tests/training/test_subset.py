"""The validation batches that stand for all hold their share of everything, or are not used."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.training.data.subset import representative_batches

ROWS, SIZE = 1280, 32
FORMS = {
    "classes": lambda y: y,
    "floats": lambda y: y.float()[:, None],
    "flags": lambda y: torch.stack([torch.arange(ROWS) % 2, y], 1).float(),
    "masks": lambda y: y.view(-1, 1, 1).expand(-1, 2, 2),
    "outliers": lambda y: 100 * y + torch.rand(ROWS, generator=torch.Generator().manual_seed(0)),
}


def chosen_rows(targets):
    x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
    batches = [{"x": a, "y": b} for a, b in zip(x.split(SIZE), targets.split(SIZE), strict=True)]
    part = representative_batches(batches, len(batches), 0.25)
    return part and torch.arange(ROWS).view(-1, SIZE)[part].flatten()


@given(rare=st.integers(1, 400), first=st.integers(0, ROWS - 1), form=st.sampled_from([*FORMS]))
def test_a_part_has_its_share_of_a_class_however_rare_and_wherever_it_lies(rare, first, form):
    y = (torch.arange(ROWS) < rare).long().roll(first)
    if (rows := chosen_rows(FORMS[form](y))) is not None:
        assert y[rows].float().mean().item() == pytest.approx(rare / ROWS, rel=0.3)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_ordinary_data_has_a_part(is_sorted):
    y = torch.randint(10, (ROWS,), generator=torch.Generator().manual_seed(0))
    y = y.sort().values // 5 if is_sorted else y
    rows = chosen_rows(y)
    assert len(rows) == ROWS / 4
    torch.testing.assert_close(4.0 * y[rows].bincount(), 1.0 * y.bincount(), rtol=0.2, atol=0)


def test_batches_that_cannot_be_looked_into_have_no_part():
    assert representative_batches([object()] * 40, 40, 0.25) is None
