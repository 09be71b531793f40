"""Folders that real runs wrote, shared by the tests that only read them."""

import shutil

import pytest

import lrsearch
from tests.analysis import real
from tests.tiny import ROOT


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Gives the run of a name in `real.STUDIES` or `real.CALLS`, as loaded from its folder."""
    home = tmp_path_factory.mktemp("real")
    shutil.copytree(ROOT / "tests/compatibility/format-1/run", home / "release")

    def load(name):
        if not (home / name).exists():
            real.train(name, home / name)
        return lrsearch.load(home / name)

    return load
