"""`make gpu-check` itself."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
COMMAND = (sys.executable, BENCHMARKS / "gpu_check.py")


def test_it_goes_on_after_a_failure_or_a_hang_and_sums_up(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    check = importlib.import_module("gpu_check")
    parts = {"wrong": ("exit('the cause')", 200), "stuck": ("import signal; signal.pause()", 0.2), "right": ("", 200)}
    outcomes = [
        check.run_part(name, ("-c", code), os.environ, time.monotonic() + limit_s, tmp_path)
        for name, (code, limit_s) in parts.items()
    ]
    assert [each.verdict for each in outcomes] == ["FAILED, with status 1", "FAILED, out of time", "passed"]
    assert "the cause" in capsys.readouterr().out
    assert (check.summary(outcomes)[1], check.summary(outcomes[2:])[1]) == (1, 0)


def test_it_refuses_without_a_gpu():
    done = subprocess.run(COMMAND, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 1 and "needs a GPU" in done.stderr and "sees 0 GPUs" in done.stderr


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_rehearsal_passes():
    done = subprocess.run([*COMMAND, "--tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert all(words in done.stdout for words in ("over cuBLAS", "Prefill attention", "tokens/s"))
