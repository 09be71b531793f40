import functools
import json
import logging
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrsearch
from lrsearch import InputError
from lrsearch.config.resolved import differences
from lrsearch.config.secrets import VARIABLE, expand, hidden, revealed, scrub
from tests import tiny

SECRET, ROTATED = "s3same-Open9", "s3same-Shut7"
RANDOM = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6"


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    """As in a new process, which has seen no study."""
    monkeypatch.setattr("lrsearch.config.secrets._seen", set())


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: SECRET} for name in ("token", "hf_token", "apiKey", "db_password", "secret")),
        {"use_auth_token": SECRET},
        {"key": RANDOM},
        {"options": {"headers": {"X-Api-Key": SECRET}}},
        {"auth": ["me", SECRET]},
        {"access": f"hf_{RANDOM}"},
        {"url": f"https://{SECRET}@host/repo.git"},
        {"url": f"postgresql://me:{SECRET}@ and/more@host/db"},
        {"urls": [f"https://host/a.csv?expires=1&X-Amz-Signature={SECRET}"]},
        {"dsn": f"host=db user=me password={SECRET} port=1"},
        {"odbc": f"Server=db;Pwd={SECRET};"},
        {"header": f"Authorization: Bearer {SECRET}"},
        {"words": ["train.py", "--api-key", SECRET, f"--token={SECRET}"]},
    ],
    ids=str,
)
def test_a_secret_is_hidden_and_any_other_may_take_its_place(arguments):
    rotated = json.loads(json.dumps(arguments).replace(SECRET, ROTATED).replace("a1B2", "z9Y8"))
    stored = hidden({"task": arguments})
    assert SECRET not in str(stored) and RANDOM not in str(stored)
    assert hidden(stored) == stored
    assert not list(differences(stored, hidden({"task": rotated})))
    with pytest.raises(InputError, match="environment variable LRSEARCH_TASK_"):
        revealed(stored)


def test_ordinary_settings_stay_as_they_are(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    arguments = {
        **{"max_tokens": 512, "pad_token": "padding", "tool_token": "<tool_call>", "token": True},
        **{"tokenizer": "bert-base", "key": "valid_loss", "sort_key": "length", "stars": "***"},
        **{"prompt": "${question} the password is ${ANSWER}", "path": "/srv/postgres/a@2x.png"},
        "urls": ["https://host:8080/a@b?version=2", "hf://datasets/a/b@main", "sftp://me@host/a"],
        "revision": "0123456789abcdef0123456789abcdef01234567",
        "name": "file.py:make",
    }
    study = {"task": arguments, "data": {"name": "table", "types": {"password": "category"}}}
    assert hidden(study) == revealed(study) == study
    text = "task.hf_token: unknown key; the password is wrong; max_tokens=3 at tcp://a:1 or a@b"
    assert scrub(text) == text


@given(st.text(string.ascii_letters + string.digits + "@:#?/!%& ", max_size=12))
def test_any_password_in_a_url_is_removed_and_can_be_given_again(password):
    url = f"db://me:Zq{password.replace('://', '')}Qz@host/name"
    assert scrub(f"cannot reach {url} today") == "cannot reach db://***@host/name today"
    [name] = VARIABLE.findall(stored := hidden(url, ("url",)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, url[5:-10])
        assert revealed(stored) == expand(stored) == url


def test_another_host_is_a_difference_that_shows_no_password():
    old, new = ({"data": {"url": f"db://me:{SECRET}@{host}/x"}} for host in ("one", "two"))
    [line] = differences(old, hidden(new))
    assert "@one" in line and "@two" in line and SECRET not in line


GATED = """
import logging, pathlib, lrsearch
from tests import tiny

class Upload(lrsearch.Callback):
    def __init__(self, url):
        self.url = url
    def on_epoch_end(self, state):
        if pathlib.Path("fail").exists() and state.epoch == 2:
            logging.getLogger("lrsearch.user").warning("Trying %s", self.url)
            raise ConnectionError(pathlib.Path("given").read_text() + " is refused at " + self.url)

def make(token):
    pathlib.Path("given").write_text(token)
    return tiny.make_task()
"""


def study_with(secret):
    callback = {"name": "gated.py:Upload", "url": f"https://me:{secret} x@host/up"}
    study = {"task": {"name": "gated.py:make", "token": secret}, "callbacks": [callback]}
    study |= {"epochs": 2, "search": {"strategy": "greedy", "gammas": [2]}, "mirror": "copy"}
    Path("study.yaml").write_text(json.dumps(study))
    return "run", "study.yaml", "--output", "out"


def holding(secret):
    paths = [path for folder in ("out", "copy") for path in Path(folder).rglob("*")]
    return [path for path in paths if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_run_keeps_no_secret_resumes_with_a_new_one_and_asks_for_it_later(monkeypatch, caplog):
    Path("gated.py").write_text(GATED)
    Path("fail").touch()
    with caplog.at_level(logging.INFO):
        failed = tiny.command(*study_with(SECRET))
    assert failed.code == 1 and "*** is refused at https://***@host/up" in failed.err
    assert SECRET not in failed.err + caplog.text and not holding(SECRET)

    Path("fail").unlink()
    resumed = tiny.command(*study_with(ROTATED))
    assert resumed.code == 0 and "Resuming" in resumed.err and ROTATED not in resumed.out
    assert not holding(ROTATED)

    refused = tiny.command("test", "out", "--split", "valid")
    assert refused.code == 2 and "LRSEARCH_TASK_TOKEN" in refused.err
    assert Path("given").read_text() == ROTATED
    monkeypatch.setenv("LRSEARCH_TASK_TOKEN", "the third")
    monkeypatch.setenv("LRSEARCH_CALLBACKS_0_URL_LOGIN", "me:other")
    assert tiny.command("extend", "out", "--epochs", 3).code == 0
    assert Path("given").read_text() == "the third"


def test_a_folder_that_already_holds_a_secret_does_not_show_it():
    folder = tiny.greedy(lambda: tiny.make_task(), epochs=1, gammas=[1]).folder
    for name, change in {
        "run.json": lambda data: data["study"].update(task={"name": "a.py:f", "token": SECRET}),
        "status.json": lambda data: data.update(reason=f"{SECRET} has expired"),
    }.items():
        change(data := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(data))
    result = lrsearch.load(folder)
    assert result.summary["reason"] == "*** has expired"
    assert "${LRSEARCH_TASK_TOKEN}" in result.best_study
    assert SECRET not in result.report().read_text("utf-8")


def test_a_secret_from_the_environment_is_stored_by_its_name(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    task = functools.partial(lambda access: tiny.make_task(), access=SECRET)
    folder = tiny.greedy(task, epochs=1, gammas=[1], output="out").folder
    assert not holding(SECRET) and "${HUB_TOKEN}" in (folder / "run.json").read_text()


def test_a_secret_cannot_be_a_searched_value():
    urls = [f"db://me:{SECRET}@{host}" for host in ("one", "two")]
    with pytest.raises(InputError, match="secret among its values"):
        tiny.search(lambda url: tiny.make_task(), space={"task.url": urls}, output="out")
    assert not holding(SECRET)
