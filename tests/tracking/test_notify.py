import json
from dataclasses import replace
from pathlib import Path

import pytest

from lrsearch.config.tracking import NotifySettings
from lrsearch.tracking.notify import Notifier
from tests.tracking.helpers import SECRET, crash, files_with, final_state, inbox, nothing, run


@pytest.fixture
def server(monkeypatch):
    with inbox() as server:
        monkeypatch.setenv("HOOK", f"json://{server.address}/{SECRET}")
        yield server


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """A run that skips branches and runs out of patience."""
    folder = tmp_path_factory.mktemp("notify") / "run"
    early = {"patience": 1, "min_delta": 10, "skip_after": 1, "gammas": [1, 100, 200, 300]}
    run(folder, name="<b>R&D</b>", epochs=5, pruner="none", **early)
    return final_state(folder)


def notifier(**settings):
    return Notifier(NotifySettings.model_validate({"urls": "${HOOK}"} | settings))


def lines(server):
    return [line for _, body in server.posts for line in body["message"].splitlines()]


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ("round", "Round 1, epoch 1 of 5: tried lr 0.05, 5, 10 and 15; "),
        ("skip", "Round 1 skipped lr"),
        ("early_stop", "Stopping early after round 2: the score has stopped improving."),
        ("end", "finished: patience ran out; best valid_loss"),
    ],
)
def test_each_event_can_be_chosen(server, state, event, words):
    notifier(events=[event, "failure"])(state, nothing)
    assert lines(server)[0].startswith(words)
    assert len(lines(server)) == (2 if event in ("round", "skip") else 1)


def test_what_an_outage_held_back_is_sent_once(server, state):
    tracker = notifier(events="round")
    server.status = 500
    with pytest.raises(RuntimeError, match=r"\$\{HOOK\} did not take"):
        tracker(replace(state, rounds=state.rounds[:1], summary=None), nothing)
    server.status = 200
    tracker(state, nothing)
    tracker(state, nothing)
    assert [line[:7] for line in lines(server)] == ["Round 1", "Round 2"]


def test_a_resume_does_not_repeat_earlier_rounds(server, state):
    resumed = replace(state, opening=replace(state.opening, rounds=state.rounds[:1]))
    notifier(events="round")(resumed, nothing)
    assert [line[:7] for line in lines(server)] == ["Round 2"]


def test_telegram_gets_names_as_text(server, state, monkeypatch):
    telegram = "apprise.plugins.telegram.NotifyTelegram.notify_url"
    monkeypatch.setattr(telegram, f"http://{server.address}/bot")
    monkeypatch.setenv("BOT", "123456789:abcdefg_hijklmnop")
    monkeypatch.setenv("CHAT", "987654")
    notifier(urls="tgram://${BOT}/${CHAT}", events="end")(state, nothing)
    [(path, body)] = server.posts
    assert path == "/bot123456789:abcdefg_hijklmnop/sendMessage"
    assert (str(body["chat_id"]), body["parse_mode"]) == ("987654", "HTML")
    assert "&lt;b&gt;R&amp;D&lt;/b&gt;" in body["text"]


@pytest.mark.slow
def test_a_failed_run_says_so_and_its_url_is_written_nowhere(server, capfd):
    crash("run", notify="${HOOK}", tensorboard=True)
    path, body = server.posts[-1]
    assert (path, body["type"]) == (f"/{SECRET}", "failure")
    assert lines(server)[0].startswith("Round 1")
    assert lines(server)[-1].startswith("failed: ZeroDivisionError: the model broke")
    assert not files_with(SECRET, Path("run"))
    assert SECRET not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_refusing_service_warns_and_the_run_finishes(server, capfd):
    server.status = 500
    result = run("run", notify="${HOOK}", epochs=1)
    printed = "".join(capfd.readouterr())
    assert result.summary["status"] == "finished"
    assert "warning: Notification is incomplete: ${HOOK} did not take the message" in printed
    assert SECRET not in printed + json.dumps(result.summary)
    assert not files_with(SECRET, Path("run"))
