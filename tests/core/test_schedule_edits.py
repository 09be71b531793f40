import pytest

import lrsearch
from lrsearch.config import yaml

STUDY = """
epochs: 1
data: digits
model: mlp
search:
  strategy: fixed
  schedule:
    format: 1
    clock: {epochs: 1, steps_per_epoch: 23, envelope: {shape: wsd, warmup: 0.1}}
    segments:
      - {start: 0, end: 23, values: {lr: 0.01}}
    kind: mean
    window: [20, 23]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("warmup", "warmpu", "did you mean 'warmup'"),
        ("{lr: 0.01}", "{lr: 0.01}, weight_decay: 0.1", "unknown key 'weight_decay'"),
        ("window", "windw", "needs the `window`"),
        ("format: 1", "format: '1'", "lacks `format: 1`"),
        ("end: 23", "end: all", "segments.0.end: Input should be a valid integer"),
    ],
)
def test_a_slip_in_a_pasted_schedule_is_named(old, new, message):
    with pytest.raises(lrsearch.InputError, match=message):
        lrsearch.run(yaml.Document(STUDY.replace(old, new), "best.yaml").data, quiet=True)
