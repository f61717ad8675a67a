"""A NaN or an infinity among the weights stops a worker's start, and the error names the tensor."""

import ml_dtypes
import numpy as np
import pytest

from splitfire.config import Device, WorkerConfig
from splitfire.engine.runner import load_runner
from splitfire.errors import CheckpointError
from splitfire.loading.packed.packing import pack_folder
from support.cluster import FULL
from support.pinned import pinned_model, pinned_tensors
from support.stack import FREE_PORTS, START_LIMIT_S, running, wait_for

TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F8_E4M3": ml_dtypes.float8_e4m3fn}
DOWN = "model.layers.1.mlp.down_proj.weight"


def with_value(name, folder, tensor, value):
    """The model, with the last value of one tensor changed."""
    tensors = pinned_tensors(name)
    dtype, shape, data = tensors.get(tensor, tensors["model.norm.weight"])
    values = np.frombuffer(data, TYPES[dtype]).copy()
    values[-1] = value
    return pinned_model(name, folder, tensors | {tensor: (dtype, shape, values.tobytes())})


def load(folder):
    return load_runner(WorkerConfig(str(folder), device=Device.CPU, threads=1, kv_cache_bytes=1 << 22), 16)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        *((name, DOWN, value) for name in ("llama", "llama-fp16", "llama-fp32") for value in (np.nan, np.inf, -np.inf)),
        ("llama", "model.embed_tokens.weight", np.nan),
        ("llama", "model.norm.weight", np.inf),
        ("llama-biased", "model.layers.0.self_attn.k_proj.bias", np.nan),
        ("deepseek", "model.layers.2.mlp.experts.11.up_proj.weight", np.nan),
        ("llama-fp8-block", DOWN, np.nan),
        ("llama-fp8-block", DOWN, -np.nan),
        ("qwen3-int4", f"{DOWN}_scale", np.inf),
        ("deepseek-fp8", "model.layers.1.mlp.experts.3.down_proj.weight_scale_inv", np.nan),
    ],
)
def test_every_start_names_the_tensor(tmp_path, name, tensor, value):
    folder = with_value(name, tmp_path / "model", tensor, value)
    pack_folder(folder, tmp_path / "packed", lambda *_: None)
    for each in (folder, folder, tmp_path / "packed"):  # the second start has the first one's caches
        with pytest.raises(CheckpointError, match=f"{tensor} holds a NaN or an infinity"):
            load(each)


@pytest.mark.parametrize("name", ["llama", "llama-fp16", "llama-fp32", "llama-fp8-block"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_finite_value_is_accepted(tmp_path, name, sign):
    largest = ml_dtypes.finfo(TYPES[pinned_tensors(name)[DOWN][0]]).max
    assert load(with_value(name, tmp_path, DOWN, sign * largest)).vocab_size == 211


@pytest.mark.parametrize("tensor", ["vision_model.norm.weight", "model.layers.0.self_attn.k_scale"])
def test_a_tensor_that_is_never_read_may_hold_anything(tmp_path, tensor):
    assert load(with_value("llama-fp8-block", tmp_path, tensor, np.nan)).vocab_size == 211


def test_a_cached_entry_from_before_the_check_does_not_hide_it(tmp_path, monkeypatch):
    folder = with_value("llama", tmp_path / "model", DOWN, np.nan)
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(tmp_path / "cache"))
    with monkeypatch.context() as unchecked:
        unchecked.setattr("splitfire.loading.loader.check_finite", lambda *_: None)
        load(folder)
    assert list(tmp_path.glob("cache/weights/*.blobs"))
    with pytest.raises(CheckpointError, match=DOWN):
        load(folder)


@pytest.mark.parametrize(
    "command",
    [
        "decode BAD --port=0 --pipeline-parallel-size=2",
        "decode GOOD --port=0 --speculate=BAD",
        *(["prefill BAD --port=0 --tensor-parallel-size=2", f"serve BAD {' '.join(FREE_PORTS)}"] if FULL else []),
    ],
)
def test_the_command_fails_with_the_tensors_name(tmp_path, command):
    good, bad = pinned_model("llama", tmp_path / "good"), with_value("llama", tmp_path / "bad", DOWN, np.nan)
    arguments = [word.replace("GOOD", str(good)).replace("BAD", str(bad)) for word in command.split()]
    with running(*arguments, "--kv-cache-memory=16MiB") as started:
        wait_for(lambda: started.process.poll() is not None or " ready " in started.log(), START_LIMIT_S)
        assert started.process.wait(30) == 1
        assert f"the tensor {DOWN} holds a NaN" in started.log()
        assert "Traceback" not in started.log()
