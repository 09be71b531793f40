"""What is refused before any training."""

import sys
import threading
from pathlib import Path

import pytest

from lrsearch.config.secrets import scrub
from lrsearch.config.source import StudySource
from lrsearch.core.errors import StudyError
from lrsearch.tracking import build_trackers
from tests.tiny import command
from tests.tracking.helpers import SECRET


def build(**keys):
    study = StudySource(
        {"epochs": 1, "data": "digits", "model": "mlp", **keys}, Path.cwd()
    ).validate()
    return build_trackers(study, Path.cwd())


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setenv("HOOK", "json://127.0.0.1:9/hook")
    monkeypatch.setenv("NONSENSE", f"nosuch://{SECRET}")
    monkeypatch.delenv("UNSET", raising=False)


def test_building_leaves_no_trace():
    threads = set(threading.enumerate())
    build(tensorboard=True, wandb=True, notify="${HOOK}", mirror="copy", storage="sqlite:///t.db")
    assert not list(Path().iterdir()) and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("keys", "module", "extra"),
    [
        ({"tensorboard": True}, "tensorboard", "tensorboard"),
        ({"wandb": "project"}, "wandb", "wandb"),
        ({"notify": "${HOOK}"}, "apprise", "notify"),
        ({"mirror": "copy"}, "fsspec", "mirror"),
        ({"mirror": "s3://bucket/run"}, "s3fs", "mirror"),
        ({"storage": "postgresql://127.0.0.1/db"}, "psycopg", "postgres"),
    ],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, keys, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StudyError, match=rf'pip install "\.\[{extra}\]"'):
        build(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"notify": "${UNSET}"}, "notify: the environment variable UNSET is not set"),
        ({"mirror": "${UNSET}/run"}, "mirror: the environment variable UNSET is not set"),
        ({"storage": "${UNSET}"}, "storage: the environment variable UNSET is not set"),
        ({"notify": f"tgram://{SECRET}/1"}, "put it in an environment variable"),
        ({"notify": f"tgram://{SECRET}/${{HOOK}}"}, "put it in an environment variable"),
        ({"notify": "${NONSENSE}"}, "is not a URL that Apprise understands"),
        ({"notify": {"urls": "${HOOK}", "events": "rounds"}}, "did you mean 'round'"),
        ({"storage": "${NONSENSE}"}, "should be a database URL"),
        ({"mirror": "s33://bucket"}, "did you mean 's3'"),
        ({"wandb": {"projekt": "x"}}, "did you mean 'project'"),
    ],
)
def test_bad_settings_are_named_and_not_quoted(keys, message, caplog):
    with pytest.raises(StudyError, match=message) as caught:
        build(**keys)
    assert SECRET not in str(caught.value) + caplog.text


def test_check_refuses_with_file_and_line():
    Path("study.yaml").write_text("epochs: 1\ndata: digits\nmodel: mlp\nnotify: ${UNSET}\n")
    printed = command("check", "study.yaml")
    assert printed.code == 2 and "study.yaml:4: notify: the environment variable" in printed.err


def test_scrubbing_finds_the_parts_of_a_secret(monkeypatch):
    monkeypatch.setenv("URL", "db://user:pass%21word@host/name")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    text = f"pass!word, {SECRET} and literal1 were refused"
    assert scrub(text, ["${URL}", "db://me:literal1@host"]) == "***, *** and *** were refused"
