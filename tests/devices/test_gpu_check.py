from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check.__main__ import main


@pytest.mark.slow
def test_the_gpu_check_runs_at_a_tiny_size():
    code, rows = main(["--tiny"]), Path("gpu-check.md").read_text("utf-8").splitlines()
    assert code == 0, [row for row in rows if "FAILED" in row]
    assert "a pretend GPU" in rows[0] and not any("skipped" in row for row in rows)
    assert sum("| passed |" in row for row in rows) >= 19
    assert sum(row.endswith("x |") for row in rows) == 12


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_writes_no_table(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "no CUDA GPU" in capsys.readouterr().err and not Path("gpu-check.md").exists()
