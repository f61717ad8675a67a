"""GGUF's blocks, headers and parts, against the gguf package, and every way in which a file is refused."""

import json
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from splitfire.errors import CheckpointError
from splitfire.kernels.integers import GGUF_FORMATS
from splitfire.launcher.model_files import ModelFiles
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.gguf import folder as folder_module
from splitfire.loading.gguf.blocks import unpack
from splitfire.loading.gguf.names import tagged_file
from splitfire.loading.gguf.types import TYPES
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from support.cli import invoke
from support.gguf_files import quantised, random_blocks, tiny_llama, write_gguf

METADATA, TENSORS = tiny_llama()
UP = "blk.0.ffn_up.weight"


def load(path):
    """Does all that precedes the reading of a worker's weights."""
    return ModelFiles(resolve_model(str(path))).content()


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "split.gguf", METADATA, TENSORS, split_max_tensors=6, small_first_shard=True)
    return sorted(tmp_path.glob("split-*-of-00003.gguf"))


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_each_type_equals_the_gguf_packages_dequantiser_bit_for_bit(name):
    blocks = random_blocks(Type[name], (37, 768))
    ours, theirs = unpack(name, blocks).dequantised(), gguf.dequantize(blocks, Type[name])
    assert len(np.unique(theirs)) > 1000
    np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32))


def test_the_types_numbers_and_sizes_are_the_gguf_packages():
    assert TYPES.keys() == {"F32", "F16", "BF16", "MXFP4", *GGUF_FORMATS}
    for name, each in TYPES.items():
        assert (each.number, each.block_inputs, each.block_bytes) == (Type[name], *gguf.GGML_QUANT_SIZES[Type[name]])


def test_any_part_names_the_whole_model_which_has_the_keys_of_the_unsplit_one(model, parts):
    assert [resolve_model(str(part)) for part in parts] == [parts[0]] * 3
    assert open_checkpoint(parts[0]).digest() == open_checkpoint(model).digest()
    assert read_spec(parts[0]) == read_spec(model)


def test_a_file_without_the_suffix_is_known_by_its_first_bytes(model):
    assert load(shutil.copy(model, model.with_name("sha256-0123"))) == load(model)


def test_a_missing_misnamed_or_foreign_part_is_named(parts, tmp_path):
    shutil.copy(parts[0], tmp_path / "alone.gguf")
    with pytest.raises(CheckpointError, match=r"alone\.gguf holds part 1 of 3, so its name must end in -00001-of"):
        load(tmp_path / "alone.gguf")
    write_gguf(tmp_path / "other.gguf", *tiny_llama(layers=2), split_max_tensors=7)
    for other, message in [(parts[1], "holds part 2 of 3"), (tmp_path / "other-00003-of-00003.gguf", "does not fit")]:
        shutil.copy(other, parts[2])
        with pytest.raises(CheckpointError, match=message):
            load(parts[0])
    parts[1].unlink()
    with pytest.raises(CheckpointError, match=f"{parts[1].name} is missing"):
        load(parts[0])
    with pytest.raises(CheckpointError, match=r"the file nowhere\.gguf does not exist"):
        load("nowhere.gguf")


def test_a_file_that_is_cut_anywhere_is_called_truncated(model):
    data = model.read_bytes()
    for size in (0, 3, 8, 23, 100, 1000, data.index(UP.encode()), len(data) // 2, len(data) - 1):
        model.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=r"model\.gguf is truncated"):
            load(model)


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"GGML", "is not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "Git LFS pointer"),
        (b"", 4, struct.pack("<I", 1), "version 1"),
        (b"", 4, struct.pack(">I", 3), "big-endian"),
        (b"", 8, struct.pack("<Q", 1 << 30), "claims 1073741824 tensors"),
        (b"", 16, struct.pack("<Q", 1 << 63), r"claims \d+ metadata keys"),
        (b"", 24, struct.pack("<Q", 1 << 31), r"claims at least \d+ bytes"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 1 << 28), "claims 268435456 items in 'tokenizer.ggml.tokens'"),
        (b"tokenizer.ggml.token_type", 8, struct.pack("<Q", 1 << 29), "claims 536870912 items"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"tokenizer.ggml.tokens", 24, b"\xff", "not UTF-8"),
        (b"llama.block_count", 4, struct.pack("<I", (1 << 31) - 1), "llama.block_count must be .* to 11"),
        (b"llama.attention.head_count", 4, struct.pack("<I", 1 << 30), "head_count must be"),
        (UP.encode(), 0, struct.pack("<I", 1 << 30), "claims 1073741824 dimensions"),
        (UP.encode(), 4, struct.pack("<Q", 0), "cannot have the shape"),
        (UP.encode(), 4, struct.pack("<Q", 1 << 60), "overlap"),
        (UP.encode(), 20, struct.pack("<I", Type.Q4_K), r"cannot have the shape \(32, 32\) in Q4_K"),
        (UP.encode(), 20, struct.pack("<I", Type.IQ2_XS), f"'{UP}' has the type IQ2_XS, which is not supported"),
        (UP.encode(), 20, struct.pack("<I", 999), "has the type number 999"),
        (UP.encode(), 24, struct.pack("<Q", 1), "is not aligned"),
        (UP.encode(), 24, struct.pack("<Q", 1 << 50), "is truncated"),
        (b"blk.0.attn_", 0, b"k", "has the tensor 'blk.0.attn_k.weight' twice"),
    ],
)
def test_a_damaged_header_is_refused_before_any_large_allocation(model, after, skip, new, message):
    load(model)  # so that imports do not count
    with model.open("r+b") as file:
        file.seek(file.read().index(after) + len(after) + skip)
        file.write(new)
        file.truncate(1 << 33)  # sparse, and large enough to hold what most of the counts claim
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            load(model)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.full
def test_no_damaged_byte_of_a_header_gives_another_kind_of_error(model):
    data, rng, refused = model.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(gguf.GGUFReader(model).data_offset, size=1000):
        model.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :])
        try:
            load(model)
        except CheckpointError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "gemma2"}, {}, "general.architecture 'gemma2' is not supported, only deepseek2, "),
        ({"general.type": "adapter"}, {}, "general.type = 'adapter' is not supported"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "llama.final_logit_softcapping = 30.0 is not supported"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal = False"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count is missing"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count = 8"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "llama.rope.scaling.type = 'longrope'"),
        ({"llama.attention.head_count_kv": [1, 2]}, {}, "head_count_kv must be a whole number"),
        ({"llama.context_length": None}, {}, "llama.context_length is missing"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version = 1 is not supported"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model 't5' is not supported"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "tokenizer.ggml.pre 'falcon' is not supported"),
        ({"tokenizer.ggml.pre": None}, {}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.merges": ["a c"]}, {}, "merges has 'a c'"),
        ({"tokenizer.ggml.eos_token_id": 128}, {}, "eos_token_id must be a whole number from 0 to 127"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type must be an array of 128 int values"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase = True"),
        ({}, {UP: None}, f"has no tensor {UP}, which its metadata calls for"),
        ({}, {"token_embd.weight": None}, "has no tensor token_embd.weight"),
        ({}, {UP: TENSORS[UP][1:]}, rf"{UP} has shape \(31, 32\), but metadata implies \(32, 32\)"),
        ({}, {"blk.0.attn_sinks.weight": TENSORS[UP]}, "'blk.0.attn_sinks.weight' is not supported in llama"),
        ({}, {"blk.0.attn_q_norm.weight": TENSORS[UP]}, "blk.0.attn_q_norm.weight, which its metadata does not call"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, r"rope_freqs\.weight\) must be 8 positive numbers"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "rope_freqs.weight must hold positive numbers"),
        ({}, {UP: TENSORS[UP] * np.nan}, f"the tensor {UP} holds a NaN"),
        ({}, {UP: (Type.Q8_0, np.full((32, 34), 0xFC, np.uint8))}, f"the tensor {UP} holds a NaN"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, metadata, tensors, message):
    tensors = {name: each for name, each in (TENSORS | tensors).items() if each is not None}
    with pytest.raises(CheckpointError, match=message):
        load(write_gguf(tmp_path / "model.gguf", METADATA | metadata, tensors))


def test_a_warm_start_parses_no_header_and_imports_no_arrays(model):
    time.sleep(0.05)  # a file that has only just been written gets no memo
    folder = resolve_model(str(model), weights=False)
    code = (
        "import sys; from splitfire.loading.source import resolve_model;"
        "from splitfire.models.families import read_spec; read_spec(resolve_model(sys.argv[1]));"
        "print(resolve_model(sys.argv[1], weights=False), *sys.modules)"
    )
    found, *modules = subprocess.check_output([sys.executable, "-P", "-c", code, model], text=True).split()
    assert found == str(folder)
    assert not {"gguf", "numpy", "splitfire.loading.gguf.header"} & set(modules)


def test_the_derived_files_are_renewed_when_damaged_or_outdated(model):
    files = ModelFiles(model)
    stamp, content, folder = files.stamp(), files.content(), resolve_model(str(model), weights=False)
    (folder / "tokenizer.json").write_bytes(b"")
    assert files.content() == content
    shutil.rmtree(folder)
    assert (files.stamp(), files.content()) == (stamp, content)
    write_gguf(model, METADATA | {"llama.context_length": 512}, TENSORS)
    assert read_spec(model).max_positions == 512
    assert files.stamp() != stamp and files.content() != content


def test_the_cache_is_bounded_and_need_not_be_writable(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(folder_module, "MAX_FOLDERS", 2)
    for length in range(100, 104):
        write_gguf(model, METADATA | {"llama.context_length": length}, TENSORS)
        assert read_spec(model).max_positions == length
    assert len(list(tmp_path.glob("cache/gguf/*"))) == 2
    content = load(model)
    monkeypatch.setenv("SPLITFIRE_CACHE_DIR", str(model / "not a folder"))
    assert load(model) == content


def test_plan_counts_the_files_own_bytes_and_pack_refuses(tmp_path):
    metadata, tensors = tiny_llama(width=256)
    stored, _ = quantised(tensors, lambda name: Type.Q6_K if "attn_v" in name else Type.Q4_K)
    path = write_gguf(tmp_path / "model.gguf", metadata, stored)
    plan = json.loads(invoke("plan", path, "--gpus", "1xH100", "--json").stdout)
    assert plan["checkpoint_bytes"] == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert 1 <= plan["weight_bytes_per_gpu"] / plan["checkpoint_bytes"] < 1.5  # in bf16 it would be over 3
    for name in (path, "org/repository:Q4_K_M"):
        assert "is a GGUF" in invoke("pack", name, tmp_path / "packed", env={"HF_HUB_OFFLINE": "1"}).error()


FILES = [
    "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.q4_0.GGUF", "m-Q4_0_4_4.gguf", "m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m-Q5_0.gguf", "m-Q5_0-00001-of-00002.gguf",
    "a-Q6_K.gguf", "b-Q6_K.gguf", "m-Q5_K_M.txt",
]  # fmt: skip


def test_a_tag_is_a_whole_word_of_a_files_name():
    expected = {"q4_k_m": 0, "Q4_0": 2, "f16": 5, "Q8_0": 8, "Q5_0": 9, "b-Q6_K.gguf": 12, FILES[7]: 8}
    assert {tag: FILES.index(tagged_file("org/m", tag, FILES)) for tag in expected} == expected
    assert [tagged_file("org/m", tag, FILES) for tag in ("Q4_K", "4_0", "Q5_K_M")] == [None] * 3
    with pytest.raises(CheckpointError, match=r"could be a-Q6_K\.gguf or b-Q6_K\.gguf"):
        tagged_file("org/m", "Q6_K", FILES)
