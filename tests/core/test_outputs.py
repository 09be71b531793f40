import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lrsearch
from lrsearch import InputError
from lrsearch.core import outputs
from lrsearch.core.records import Extension
from lrsearch.store.extended_folder import inherit
from lrsearch.store.reader import StoredRun
from tests import tiny
from tests.store.small import greedy


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["a.csv", 'b ".csv'])), max_size=8))
def test_only_unedited_output_is_replaced(actions):
    folder, texts, users = Path(mkdtemp(dir=".")), {}, set()
    for number, (is_user, name) in enumerate(actions):
        path, text = folder / name.replace('"', "ü"), f"id,label\n{number}\n"
        if is_user:
            path.write_text(text)
            users.add(path)
        elif path in users:
            with pytest.raises(InputError, match="left alone"):
                outputs.save(path, text)
            continue
        else:
            outputs.save(path, text)
        texts[path] = text
    assert {p: p.read_text() for p in folder.iterdir() if p.name != outputs.LIST} == texts


FILES = st.sets(st.sampled_from(["a", "b", "inner/deep/c", "inner/d"]), min_size=1)


@given(st.lists(st.tuples(st.sampled_from(["user", "export", "failure"]), FILES), max_size=6))
def test_a_folder_holds_the_last_whole_export_and_all_that_the_user_wrote(actions):
    folder, exported, users = Path(mkdtemp(dir="."), "served"), {}, {}

    def write(root, texts):
        for name, text in texts.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)

    for number, (who, names) in enumerate(actions):
        texts = dict.fromkeys(names, str(number))
        if who == "user":
            write(folder, texts)
            users |= texts
            continue
        try:
            with outputs.drafting_export(folder) as draft:
                write(draft, texts)
                if who == "failure":
                    raise InputError
            exported = texts
        except InputError:
            assert who == "failure" or users
    files = (path for path in folder.parent.rglob("[!.]*") if path.is_file())
    assert {p.relative_to(folder).as_posix(): p.read_text() for p in files} == exported | users
    assert folder.exists() == bool(exported or users)


def test_a_copy_that_the_user_made_of_an_output_is_theirs():
    outputs.save(Path("guess.csv"), "one")
    shutil.copy("guess.csv", "approved.csv")
    with pytest.raises(InputError, match=r"approved\.csv"):
        outputs.save(Path("approved.csv"), "two")


@pytest.mark.parametrize("truth", ["0.png", "other.png"])
def test_files_beside_an_output_are_written_with_it_or_not_at_all(truth):
    def predict(name, text):
        with outputs.drafting(Path(f"{name}.csv")) as draft:
            draft.write_text(text)
            (masks := draft.with_name(f"{name}_masks")).mkdir()
            (masks / "0.png").write_text(text)

    Path("val_masks").mkdir()
    Path("val_masks", truth).write_text("truth")
    with pytest.raises(InputError, match="val_masks"):
        predict("val", "guess")
    assert [path.read_text() for path in Path().rglob("*") if path.is_file()] == ["truth"]
    predict("new", "first")
    Path("new_masks/notes.txt").write_text("mine")
    predict("new", "second")
    assert sorted(path.read_text() for path in Path("new_masks").iterdir()) == ["mine", "second"]


@pytest.mark.slow
def test_every_export_leaves_a_users_file_alone():
    result, mine = greedy(epochs=1, gammas=[1]), Path("mine.txt")
    mine.write_text("mine")
    schedule = result.schedule
    for export in (result.report, lrsearch.compare(result).report, schedule.to_json):
        with pytest.raises(InputError, match=r"mine\.txt"):
            export(mine)
        export("ours.txt")
    assert mine.read_text() == "mine" and Path("ours.txt").read_text() == schedule.to_json()

    page = result.report().read_bytes() + b"<p>A remark</p>"
    (result.folder / "report.html").write_bytes(page)
    with pytest.raises(InputError, match="changed since"):
        result.report()
    (result.folder / outputs.LIST).unlink()
    assert result.report().read_bytes() != page == (result.folder / "report.html.kept").read_bytes()


def test_a_resume_keeps_what_the_user_changed_in_the_folder():
    folder = greedy(epochs=1, gammas=[1], output="out").folder
    (folder / "best.pt.damaged").write_text("from before")
    (folder / "best.pt").write_text("pruned")
    (folder / "average.pt").write_text("my own")
    (folder / "study.resolved.yaml").write_text("# notes")
    greedy(epochs=2, gammas=[1], output="out")
    kept = [path.read_text() for end in ("*.kept", "*.damaged*") for path in folder.glob(end)]
    assert sorted(kept) == ["# notes", "from before", "my own", "pruned"]

    for epochs, is_edited in ((3, False), (4, True)):
        (folder / "status.json").write_text("{}")  # as a kill leaves it: with no checksums
        if is_edited:
            torch.save({"mine": torch.ones(1)}, folder / "best.pt")
        greedy(epochs=epochs, gammas=[1], output="out")
        assert (folder / "best.pt.kept").exists() == is_edited


def test_of_two_extensions_at_once_one_gets_a_whole_folder():
    run = StoredRun.read(greedy(epochs=1, gammas=[1]).folder)
    extension = Extension(run.info.uid, 1, 1, run.rounds[0].end)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(inherit, run, run.manifest, extension, Path("new")) for _ in range(4)]
    errors = [job.exception() for job in jobs if job.exception()]
    assert list(map(type, errors)) == [InputError] * 3
    assert tiny.same_weights(lrsearch.load("new").state_dict(), run.export("best")["model"])
    assert not list(Path().glob("*.lrsearch-tmp"))
