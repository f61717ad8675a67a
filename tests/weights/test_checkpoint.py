import json
import os
import resource
import shutil
import time
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

from splitfire.errors import CheckpointError
from splitfire.loading import tensor_file
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.packed.packing import pack_folder
from splitfire.loading.tensor_file import TensorFile
from support.checkpoints import bf16, flip_bit, write_model, write_safetensors

TENSORS = {"a": bf16((6, 4)), "b": bf16((4,), 1), "c": bf16((2, 3, 4), 2)}
SECOND_SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def settled_digest(folder):
    time.sleep(0.05)  # a file that has only just been written is not remembered
    return open_checkpoint(folder).digest()


@pytest.mark.parametrize(
    "dtype",
    "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 int8 uint8 int16 int32 int64 bool".split(),  # noqa: SIM905
)
def test_values_match_what_torch_saved(tmp_path, dtype):
    saved = (torch.arange(35).reshape(7, 5) * 1.25 - 9).to(getattr(torch, dtype))
    save_file({"w": saved, "scalar": saved[2, 2].clone()}, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.read("w").dtype.name == dtype
    assert checkpoint.read("w", slice(2, 5)).astype(float).tolist() == saved[2:5].double().tolist()
    assert checkpoint.read("scalar").astype(float).tolist() == saved[2, 2].double().tolist()


def test_a_range_of_rows_takes_only_its_own_memory(tmp_path):
    checkpoint = open_checkpoint(write_model(tmp_path / "m", {"w": bf16((4096, 256))}))
    tracemalloc.start()
    rows = checkpoint.read("w", slice(1000, 1100))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.nbytes <= peak_bytes < 2 * rows.nbytes


def test_the_digest_depends_on_the_tensors_alone(tmp_path):
    dtype, shape, data = TENSORS["a"]
    others = [
        TENSORS | {"a": ("F16", shape, data)},
        TENSORS | {"a": (dtype, (4, 6), data)},
        TENSORS | {"a": bf16(shape, 9)},
        {name.replace("c", "d"): tensor for name, tensor in TENSORS.items()},
        {"a": TENSORS["a"]},
    ]
    digest = open_checkpoint(write_model(tmp_path / "one", TENSORS)).digest()
    assert open_checkpoint(write_model(tmp_path / "two", dict(reversed(TENSORS.items())), 2)).digest() == digest
    digests = {open_checkpoint(write_model(tmp_path / str(i), other)).digest() for i, other in enumerate(others)}
    assert len(digests - {digest}) == len(others)


def test_a_second_start_reads_no_weights(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "m", TENSORS)
    digest = settled_digest(folder)
    monkeypatch.delattr(TensorFile, "read")
    assert open_checkpoint(folder).digest() == digest


@pytest.mark.parametrize("pause_s", [0, 0.05])
def test_a_change_is_seen_even_if_it_keeps_the_size_and_the_mtime(tmp_path, pause_s):
    path = write_model(tmp_path / "m", TENSORS) / "model.safetensors"
    time.sleep(pause_s)
    before, status = open_checkpoint(path.parent).digest(), path.stat()
    flip_bit(path, -1)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_checkpoint(path.parent).digest() != before


def test_a_remembered_packed_folder_is_refused_once_a_bit_flips(tmp_path, cache):
    pack_folder(write_model(tmp_path / "m", TENSORS), tmp_path / "packed", lambda *_: None)
    assert settled_digest(tmp_path / "packed") == settled_digest(tmp_path / "m")
    assert len(list((cache / "digests").iterdir())) == 2
    flip_bit(tmp_path / "packed/model.packed.safetensors", -1)
    for _ in range(2):  # a refusal is not remembered as a success
        with pytest.raises(CheckpointError, match=r"model\.packed\.safetensors is damaged"):
            settled_digest(tmp_path / "packed")


def test_a_damaged_or_unwritable_memo_changes_nothing(tmp_path, cache, monkeypatch):
    folder = write_model(tmp_path / "m", TENSORS)
    digest = settled_digest(folder)
    (memo,) = (cache / "digests").iterdir()
    flip_bit(memo, 0)
    assert settled_digest(folder) == digest
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(memo))
    assert settled_digest(folder) == digest


def test_a_file_that_changes_after_its_digest_is_not_read(tmp_path):
    folder = write_model(tmp_path / "m", TENSORS)
    checkpoint = open_checkpoint(folder)
    time.sleep(0.05)
    flip_bit(folder / "model.safetensors", -1)
    with pytest.raises(CheckpointError, match="changed while"):
        checkpoint.read("c")


def test_a_file_that_is_replaced_by_one_of_the_same_size_and_mtime_is_not_read(tmp_path):
    path = write_model(tmp_path / "m", TENSORS) / "model.safetensors"
    checkpoint = open_checkpoint(path.parent)
    other = write_model(tmp_path / "other", TENSORS | {"a": bf16((6, 4), 9)}) / "model.safetensors"
    time.sleep(0.05)
    shutil.copystat(path, other)
    other.replace(path)
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while"):
        checkpoint.read("a")


def test_the_library_never_maps_a_file_that_can_be_truncated_under_it(tmp_path, monkeypatch):
    path, safe_open = write_model(tmp_path / "m", TENSORS) / "model.safetensors", tensor_file.safe_open
    monkeypatch.setattr(tensor_file, "safe_open", lambda *a, **k: os.truncate(path, 0) or safe_open(*a, **k))
    checkpoint = open_checkpoint(path.parent)
    assert list(checkpoint.tensors) == list(TENSORS)
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while"):
        checkpoint.read("a")


def test_a_limit_on_the_size_of_written_files_does_not_prevent_reading(tmp_path):
    folder, limits = write_model(tmp_path / "m", TENSORS), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        data = open_checkpoint(folder).read("c").tobytes()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert data == TENSORS["c"][2]


def test_tensors_are_found_after_each_dtype_of_the_library(tmp_path):
    widths = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "BOOL": 8, "C64": 64}
    tensors = {dtype: (dtype, (8,), bytes(bits)) for dtype, bits in widths.items()} | TENSORS
    assert open_checkpoint(write_model(tmp_path / "m", tensors)).read("c").tobytes() == TENSORS["c"][2]


def test_a_file_cut_at_any_length_is_called_truncated(tmp_path):
    path = write_model(tmp_path / "m", TENSORS) / "model.safetensors"
    for size_bytes in reversed(range(path.stat().st_size)):
        os.truncate(path, size_bytes)
        with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
            open_checkpoint(path.parent)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "does not start with a safetensors header"),
        (bytes(64), "invalid JSON"),
        (with_header([]), "invalid JSON in header: invalid type: sequence"),
        (with_header({"w": None}), "invalid type: null"),
        (
            with_header({"w": {"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]}}),
            "invalid value: integer `-2`",
        ),
        (with_header({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}), "invalid shape"),
        (with_header({"w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}), "invalid offset for tensor `w`"),
        (with_header({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}), "is damaged: .* bytes, not"),
        (with_header({"w": {"dtype": "Q9", "shape": [1], "data_offsets": [0, 8]}}), "unknown variant `Q9`"),
        (with_header({"w": ["F32", [1], [0, 4]]}), "is damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors .*{message}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (None, f"{SECOND_SHARD} is missing"),
        ({}, f"{SECOND_SHARD} lacks tensor 'b'"),
        (TENSORS, f"both .*{SECOND_SHARD}"),
    ],
)
def test_a_missing_or_wrong_shard_is_refused_by_name(tmp_path, shard, message):
    path = write_model(tmp_path / "m", TENSORS, shards=2) / SECOND_SHARD
    path.unlink() if shard is None else write_safetensors(path, shard)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(path.parent)


@pytest.mark.parametrize("index", [{}, {"weight_map": {}}, {"weight_map": {"a": 1}}, {"weight_map": {"a": "../x"}}])
def test_a_malformed_index_is_refused_by_name(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=r"index\.json is damaged"):
        open_checkpoint(tmp_path)


def test_a_missing_tensor_and_an_unknown_dtype_are_named(tmp_path):
    checkpoint = open_checkpoint(write_model(tmp_path / "m", {"w": ("F4", (4,), b"ab")}))
    with pytest.raises(CheckpointError, match="has no tensor 'x'"):
        checkpoint.read("x")
    with pytest.raises(CheckpointError, match="'w' has the unsupported dtype 'F4'"):
        checkpoint.read("w")
