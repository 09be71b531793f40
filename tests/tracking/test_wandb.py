import json
import struct
from pathlib import Path

import pytest

from tests.tracking.helpers import SECRET, crash, files_with, free_port, run

pytestmark = pytest.mark.slow
BLOCK = 32768


def records(path):
    """An offline run is a LevelDB log of protocol buffers, behind a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % BLOCK) and left < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_an_offline_run_holds_the_curves_across_a_resume_and_no_key(monkeypatch, tmp_path, capfd):
    key = (SECRET.replace("-", "") * 3)[:40]
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(f"WANDB_{name}", f"http://127.0.0.1:{free_port()}")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    settings = {"wandb": {"project": "tiny", "offline": True, "tags": "a"}}
    crash("run", **settings)
    result = run("run", **settings)

    assert "warning" not in capfd.readouterr().err
    logs = [list(records(path)) for path in sorted(Path("run/wandb").glob("offline-*/*.wandb"))]
    opened = [next(r.run for r in log if r.HasField("run")) for log in logs]
    assert len(opened) == 2 and opened[0].run_id == opened[1].run_id
    assert (opened[1].project, list(opened[1].tags)) == ("tiny", ["a"])
    assert values(opened[1].config.update)["epochs"] == 3
    assert [r.exit.exit_code for log in logs for r in log if r.HasField("exit")] == [1, 0]

    before, after = (
        {r.history.step.num: values(r.history.item) for r in log if r.HasField("history")}
        for log in logs
    )
    assert before and all(after[row]["step"] == before[row]["step"] for row in before)
    winner = [row["winner/valid_loss"] for row in after.values() if "winner/valid_loss" in row]
    assert winner == list(result.history.query("state == 'won'").valid_loss)
    assert any("branch-5/lr/group-0" in row for row in after.values())
    summaries = [values(r.summary.update) for r in logs[1] if r.HasField("summary")]
    assert result.summary["best_value"] in [each.get("best_value") for each in summaries]
    assert not files_with(key, tmp_path)
