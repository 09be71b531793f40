"""Weights files that are not what was written: each is recovered, or named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lrsearch
from lrsearch import InputError
from lrsearch.store import files
from tests import tiny
from tests.store.small import greedy
from tests.tiny import same_weights


def search(output, **settings):
    return greedy(epochs=2, average_best=2, output=output, **settings)


def flip_a_weight(path):
    """Damage that `torch.load` does not notice."""
    content = torch.load(path)
    weight = content.get("model", content)["0.weight"].numpy().tobytes()
    data = path.read_bytes()
    assert weight in data
    path.write_bytes(data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    torch.load(path)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def empty(path):
    path.write_bytes(b"")


def swap(path):
    torch.save(tiny.make_task().model.state_dict(), path)


def forget_checksums(run):
    """The folder as the first release wrote it."""
    status = json.loads((run / "status.json").read_text())
    del status["checksums"]
    (run / "status.json").write_text(json.dumps(status))


DAMAGES = [flip_a_weight, truncate, empty, Path.unlink, swap]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return search(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def run(whole):
    return Path(shutil.copytree(whole.folder, "run"))


def test_an_intact_folder_draws_no_warning(run, caplog):
    lrsearch.load(run).state_dict("average")
    forget_checksums(run)
    lrsearch.load(run).state_dict("average")
    assert not caplog.text


@pytest.mark.parametrize("damage", DAMAGES)
def test_best_pt_is_named_on_loading_and_written_again_by_the_same_call(run, whole, damage, caplog):
    damage(run / "best.pt")
    left = (run / "best.pt").read_bytes() if (run / "best.pt").exists() else None
    result = lrsearch.load(run)
    assert f"{run / 'best.pt'} is " in caplog.text
    assert same_weights(result.state_dict(), whole.state_dict())

    tiny.assert_same_run(search(run), whole)
    assert same_weights(torch.load(run / "best.pt"), whole.state_dict())
    assert left is None or (run / "best.pt.damaged").read_bytes() == left
    caplog.clear()
    assert lrsearch.load(run).summary["status"] == "finished"
    assert not caplog.text


@pytest.mark.parametrize("damage", DAMAGES[:-1])
def test_it_is_noticed_without_a_recorded_checksum_too(run, whole, damage, caplog):
    forget_checksums(run)
    damage(run / "best.pt")
    assert same_weights(lrsearch.load(run).state_dict(), whole.state_dict())
    assert f"{run / 'best.pt'} is " in caplog.text


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_best_pt_never_stands_in_for_its_checkpoint(run, damage):
    damage(run / "best.pt")
    for path in run.glob("checkpoints/raw-*"):
        flip_a_weight(path)
    with pytest.raises(InputError, match=r"raw-branch.* is damaged.*best\.pt is"):
        lrsearch.load(run).state_dict()


@pytest.mark.parametrize("damage", DAMAGES)
def test_average_pt_is_named_and_made_again(run, whole, damage):
    damage(run / "average.pt")
    with pytest.raises(InputError, match=r"average\.pt is"):
        lrsearch.load(run).state_dict("average")
    assert same_weights(search(run).state_dict("average"), whole.state_dict("average"))


@pytest.mark.parametrize(
    ("damage", "file", "checkpoint"),
    [
        (flip_a_weight, "run/best.pt", "run"),
        (swap, "run/best.pt", "run/best.pt"),
        (flip_a_weight, "run/checkpoints/initial.pt", "run/checkpoints/initial.pt"),
        (flip_a_weight, "copy.pt", "copy.pt"),
        (truncate, "copy.pt", "copy.pt"),
    ],
)
def test_a_study_does_not_start_from_a_damaged_checkpoint(run, damage, file, checkpoint):
    shutil.copy(run / "best.pt", "copy.pt")
    damage(Path(file))
    with pytest.raises(InputError, match=f"{Path(file).name} is damaged"):
        search("next", checkpoint=checkpoint)


def test_a_checkpoint_without_checksums_still_loads(whole):
    torch.save(whole.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(whole.state_dict(), "unchecked.pt")
    for name in ("legacy.pt", "unchecked.pt"):
        started = search(f"from-{name}", checkpoint=name).state_dict("initial")
        assert same_weights(started, whole.state_dict())


def test_a_damaged_copy_in_the_mirror_is_mended_when_it_is_restored(whole):
    search("run", mirror="copy")
    flip_a_weight(Path("copy/best.pt"))
    search("elsewhere", mirror="copy")
    for folder in ("elsewhere", "copy"):
        assert same_weights(torch.load(f"{folder}/best.pt"), whole.state_dict())


@settings(max_examples=150)
@given(data=st.data())
def test_no_changed_byte_gives_other_weights_unnoticed(whole, data):
    content = bytearray((whole.folder / "best.pt").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (path := whole.folder / "changed.pt").write_bytes(content)
    try:
        files.verify_archive(path)
        loaded = files.read_tensors(path)
    except InputError as error:
        assert "changed.pt" in str(error)
    else:
        assert same_weights(loaded, whole.state_dict())
