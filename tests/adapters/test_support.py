import pytest

from lrsearch.adapters.support import SupportReport
from lrsearch.core.errors import InputError


def test_all_refusals_come_in_one_error():
    report = SupportReport("Trainer")
    report.raise_if_refused()
    report.refuse("fsdp", "it shards the model.")
    report.refuse("deepspeed", "it owns the optimizer.")
    with pytest.raises(InputError, match=r"this Trainer\.\n- fsdp: it shards.*\n- deepspeed: "):
        report.raise_if_refused()


def test_what_is_left_out_is_listed_once():
    report = SupportReport("Trainer")
    assert report.notes() == ()
    for name in ("saving", "logging", "saving"):
        report.leave_out(name)
    scheduler, left_out = report.notes("linear")
    assert "(linear) is set aside" in scheduler
    assert left_out.endswith(": saving, logging.")
