"""Our calls to flash-attn: to a stand-in, and on a GPU that has it, to the real one."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from splitfire.errors import ConfigError
from splitfire.kernels.checks.rig import Rig, batch_of, noise, read
from splitfire.kernels.cuda import flash
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.kv.spec import KvShape, Window
from support.gpu import DEVICE, TritonKernels

STAND_IN = Path(__file__).parents[1] / "support/stand_ins/flash_attn/__init__.py"
GROUPED = KvShape(2, 2, 16, 16, False)
# A prompt's later chunk, a stream, and a new prompt.
RUNS = (range(60, 75), range(40, 41), range(7))


@pytest.fixture
def calls(monkeypatch):
    library = SimpleNamespace(**runpy.run_path(STAND_IN))
    if torch.cuda.is_available() and find_spec("flash_attn"):
        import flash_attn

        checked, real = library.flash_attn_varlen_func, flash_attn.flash_attn_varlen_func
        library.flash_attn_varlen_func = lambda *args, **kwargs: (checked(*args, **kwargs), real(*args, **kwargs))[1]
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    return library.calls


def attended(kernels, shape, runs, window, has_sinks):
    rig, written, rows = Rig(kernels), batch_of([range(run.stop) for run in runs]).tokens, batch_of(runs).tokens
    cache = kernels.kv_cache(shape, written.page_tables.size)
    cache.data.fill_(torch.nan)
    keys = rig.noisy(1, written, shape.key_dim, shape.heads)
    kernels.write_kv(cache, 1, keys, rig.noisy(2, written, shape.value_dim, shape.heads))
    queries, out = rig.noisy(3, rows, shape.key_dim, 4), rig.empty(rows, shape.value_dim, 4)
    scales = kernels.constant(1 + noise(4, 100) / 4)
    sinks = kernels.constant(4 + noise(5, 4)) if has_sinks else None
    kernels.capture(lambda: kernels.attend(cache, 1, queries, 0.3, out, window, scales, sinks))()
    return read(out)


def check(shape=GROUPED, runs=RUNS, window=None, has_sinks=False):
    ours = attended(TritonKernels(DEVICE, attention=flash.FlashAttention()), shape, runs, window, has_sinks)
    np.testing.assert_allclose(ours, attended(ReferenceKernels(1), shape, runs, window, has_sinks), atol=0.04)


@pytest.mark.parametrize(
    ("window", "keys"), [(None, 75 + 7), (Window(10, False), 24 + 7), (Window(33, True), 33 + 9 + 7)], ids=str
)
def test_it_takes_the_prompts_with_only_the_keys_that_they_see(calls, window, keys):
    check(window=window)
    assert set(calls) == {(15 + 7, keys)}


def test_our_kernel_takes_heads_with_sinks(calls):
    check(has_sinks=True)
    assert not calls


def test_it_takes_rows_whose_positions_skip(calls):
    check(runs=[range(3, 40, 6)])
    assert calls[-1] == (7, sum(range(4, 41, 6)))


@pytest.mark.parametrize("shape", [KvShape(2, 1, 40, 32, True), KvShape(2, 2, 12, 12, False)], ids=["latent", "narrow"])
def test_our_kernel_takes_the_heads_that_it_cannot(calls, shape):
    check(shape)
    assert not calls


def test_our_kernel_takes_streams_and_a_step_whose_copy_would_be_too_large(calls, monkeypatch):
    check(runs=[range(40, 41), range(5, 7)])
    monkeypatch.setattr(flash, "MAX_COPIED_BYTES", 82 * 2 * 32 * 2 - 1)
    check()
    assert not calls


def test_a_library_that_does_not_load_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ConfigError, match="cannot load flash-attn"):
        flash.FlashAttention()
