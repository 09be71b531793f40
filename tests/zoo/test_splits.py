import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.config.data import DataSettings
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.splits import Splitter


def split(count, seed=0, folds=None, fold=None, shares=None, **keys):
    splitter = Splitter(DataSettings(name="any", **shares or {}), seed, folds, fold)
    return splitter.split(["train"] * count, **keys)


@given(st.lists(st.integers(1, 60), min_size=8, max_size=12), st.integers(0, 99))
def test_every_row_is_in_one_split_and_every_class_is_trained_on(counts, seed):
    labels = np.repeat(np.arange(len(counts) + 1), [40, *counts])
    splits = split(len(labels), seed, shares={"test": 0.1}, labels=labels)
    assert sorted(np.concatenate([*splits.values()])) == list(range(len(labels)))
    assert set(labels[splits["train"]]) == set(labels)
    found = np.bincount(labels[splits["valid"]], minlength=len(counts) + 1)
    assert np.abs(found - 0.2 * np.bincount(labels)).max() <= 3


def test_the_seed_decides():
    assert list(split(50, 1)["valid"]) == list(split(50, 1)["valid"]) != list(split(50, 2)["valid"])


def test_any_leading_part_of_validation_has_all_classes():
    labels = np.repeat(np.arange(4), 100)
    assert set(labels[split(400, labels=labels)["valid"][:8]]) == {0, 1, 2, 3}


@given(st.lists(st.integers(2, 30), min_size=9, max_size=15), st.integers(2, 4))
def test_folds_keep_groups_whole_and_share_their_test_rows(sizes, folds):
    groups = np.repeat([f"g{index}" for index in range(len(sizes))], sizes)
    keys = {"shares": {"test": 0.1}, "groups": list(groups)}
    every = [split(len(groups), 0, folds, fold, **keys) for fold in range(folds)]
    for splits in every:
        names = [set(groups[rows]) for rows in splits.values()]
        assert sum(map(len, names)) == len(sizes)
        assert list(splits["test"]) == list(every[0]["test"])
    validated = np.concatenate([every[0]["test"], *(splits["valid"] for splits in every)])
    assert sorted(validated) == list(range(len(groups)))


@pytest.mark.parametrize(("folds", "fold"), [(None, None), (3, 0), (3, 2)])
def test_in_time_order_nothing_later_is_trained_on(folds, fold):
    times = np.random.default_rng(0).integers(0, 25, 100)
    splits = split(100, 0, folds, fold, {"test": 0.2}, times=times)
    train, valid, test = (times[rows] for rows in splits.values())
    assert train.max() < valid.min() <= valid.max() < test.min()


def test_limit_caps_each_split():
    assert [len(rows) for rows in split(500, shares={"limit": 20}).values()] == [20, 20]


def test_too_little_to_split_is_refused():
    with pytest.raises(InputError, match="from 1 groups"):
        split(10, groups=["one"] * 10)
    with pytest.raises(InputError, match="folds: is more than the data allows"):
        split(3, 0, 5, 0)
