import json
import math
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.errors import CheckpointError
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.packed.packing import pack_folder, unpack_folder
from splitfire.loading.packed.tiles import Grid, TileSize, decode_band, encode_band
from splitfire.loading.source import resolve_model
from splitfire.loading.tensor_file import DTYPES, Header, TensorFile, TensorInfo, numpy_dtype
from support import packed_reader
from support.checkpoints import bf16, contents, flip_bit, version_1_tensors, write_model

VERSION_1 = Path(__file__).parent / "version_1"
SMALL_TILES = TileSize(16, 256)
PACKED = "model.packed.safetensors"


def quiet(done_bytes, total_bytes):
    assert done_bytes <= total_bytes


def packed_model(folder, tensors, size=SMALL_TILES, shards=1):
    pack_folder(write_model(folder / "original", tensors, shards), folder / "packed", quiet, size)
    return folder / "packed"


def assert_survives(folder, tensors, size, shards=1):
    packed = packed_model(folder, tensors, size, shards)
    unpack_folder(packed, folder / "restored", quiet)
    assert contents(folder / "restored") == contents(folder / "original") == packed_reader.read_folder(packed)
    checkpoint = open_checkpoint(packed)
    assert checkpoint.digest() == open_checkpoint(folder / "original").digest()
    for name, (dtype, shape, data) in tensors.items():
        assert (checkpoint.tensors[name].dtype, checkpoint.tensors[name].shape) == (dtype, shape)
        if dtype in DTYPES:
            assert (checkpoint.read(name).shape, checkpoint.read(name).tobytes()) == (shape, data)
    return checkpoint


@st.composite
def tensor(draw):
    dtype = draw(st.sampled_from(["BF16"] * 8 + sorted(DTYPES)))
    shape = tuple(draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 17, 33]), max_size=3)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    data = rng.integers(0, 256, (math.prod(shape), numpy_dtype(dtype).itemsize), np.uint8)
    data[:, -1] &= draw(st.sampled_from([0xFF, 0x83, 0x00]))  # from incompressible to constant
    return dtype, shape, data.tobytes()


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.lists(tensor(), max_size=4), st.sampled_from([TileSize(), SMALL_TILES, TileSize(5, 93)]), st.slices(34))
def test_any_tensors_survive_and_any_rows_read_back(tensors, size, rows):
    named = {f"t{index}": value for index, value in enumerate(tensors)}
    rows = slice(rows.start, rows.stop)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = assert_survives(Path(folder), named, size)
        for name, (dtype, shape, data) in named.items():
            if shape:
                expected, found = (
                    np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)[rows],
                    checkpoint.read(name, rows),
                )
                assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.sampled_from(["BF16", "F16"]), st.sampled_from([1, 37, 256, 300, 1000]), st.integers(0, 99))
def test_all_65536_bit_patterns_survive_in_coded_tiles(dtype, columns, seed):
    # Scattered among ordinary weights: on their own they would be stored raw, and so test no coding.
    _, shape, data = bf16((600_000 // columns, columns), seed)
    values = np.frombuffer(data, "<u2").copy()
    values[np.random.default_rng(seed).permutation(values.size)[:65536]] = np.arange(65536)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = assert_survives(Path(folder), {"w": (dtype, shape, values.tobytes())}, TileSize())
        assert checkpoint.files[0].status.st_size < 0.9 * len(data)


def test_incompressible_data_stays_raw(tmp_path):
    noise = np.random.default_rng(0).permutation(65536).astype("<u2").tobytes()
    assert_survives(tmp_path, {"w": ("BF16", (256, 256), noise)}, TileSize())
    assert packed_reader.File(tmp_path / "packed" / PACKED).tiles == noise


def test_shards_and_unknown_dtypes_survive(tmp_path):
    assert_survives(tmp_path, version_1_tensors(), SMALL_TILES, shards=3)
    assert not {"model.safetensors", "model.safetensors.index.json"} & set(contents(tmp_path / "packed"))


def test_the_committed_version_1_folder_stays_readable(tmp_path):
    original = write_model(tmp_path / "original", version_1_tensors(), shards=2)
    unpack_folder(VERSION_1, tmp_path / "restored", quiet)
    assert contents(tmp_path / "restored") == contents(original) == packed_reader.read_folder(VERSION_1)
    assert open_checkpoint(VERSION_1).digest() == open_checkpoint(original).digest()


def test_a_version_1_file_opens_though_the_library_would_refuse_its_original(tmp_path, monkeypatch):
    text = json.dumps(
        {"__metadata__": {"step": 7}, "w": {"dtype": "Q9", "shape": [3], "data_offsets": [0, 5]}}
    ).encode()
    raw, original = len(text).to_bytes(8, "little") + text, write_model(tmp_path / "original", {})
    (original / "model.safetensors").write_bytes(raw + b"bytes")
    source = TensorFile.__new__(TensorFile)  # as the first release opened it
    source.path = original / "model.safetensors"
    source.status, source.header = source.path.stat(), Header(raw, {}, {"w": TensorInfo("Q9", (3,), 0, 5)})
    monkeypatch.setattr("splitfire.loading.packed.packing.open_ordinary_files", lambda _: [source])
    pack_folder(original, tmp_path / "packed", quiet)
    unpack_folder(tmp_path / "packed", tmp_path / "restored", quiet)
    assert contents(tmp_path / "restored") == contents(original)


def test_a_range_of_rows_reads_only_its_tiles(tmp_path, monkeypatch):
    packed = packed_model(tmp_path, {"w": bf16((160, 64))})
    checkpoint, sizes, read = open_checkpoint(packed), [], TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda *args: sizes.append(args[3] - args[2]) or read(*args))
    checkpoint.read("w", slice(32, 48))
    assert 0 < sum(sizes) < (packed / PACKED).stat().st_size / 10


def test_a_range_of_columns_needs_only_its_tiles(tmp_path):
    weights = bf16((32, 160))
    file = packed_reader.File(packed_model(tmp_path, {"w": weights}) / PACKED)
    assert np.array_equal(file.matrix("w", 20, 40), np.frombuffer(weights[2], "<u2").reshape(32, 160)[:, 20:40])
    assert (file.tiles_decoded, len(file.table)) == (4, 20)


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    original = write_model(tmp_path / "original", {"w": ("BF16", (1 << 17, 256), bf16((512, 256))[2] * 256)})
    tracemalloc.start()
    try:
        pack_folder(original, tmp_path / "packed", quiet)
        unpack_folder(tmp_path / "packed", tmp_path / "restored", quiet)
        open_checkpoint(tmp_path / "packed").digest()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < (original / "model.safetensors").stat().st_size / 4


def test_a_flipped_bit_in_any_byte_of_any_file_is_refused_by_name(tmp_path):
    packed = packed_model(tmp_path, {"w": bf16((17, 18)), "b": bf16((3,))})
    good = open_checkpoint(packed).digest()
    for path in sorted(packed.iterdir()):
        for offset in range(path.stat().st_size):
            flip_bit(path, offset, offset % 8)
            with pytest.raises(CheckpointError) as refusal:
                open_checkpoint(packed).digest()
            assert str(refusal.value).startswith(str(path))
            assert "\n" not in str(refusal.value)
            flip_bit(path, offset, offset % 8)
    assert open_checkpoint(packed).digest() == good


def test_a_damaged_tile_is_neither_read_nor_unpacked(tmp_path):
    packed = packed_model(tmp_path, {"w": bf16((40, 40))})
    flip_bit(packed / PACKED, -100)
    with pytest.raises(CheckpointError, match=PACKED):
        open_checkpoint(packed).read("w")
    with pytest.raises(CheckpointError, match=PACKED):
        unpack_folder(packed, tmp_path / "restored", quiet)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["original", "packed"]


@pytest.mark.parametrize("name", sorted(path.name for path in VERSION_1.iterdir()))
@pytest.mark.parametrize("change", [lambda d: d[:-1], lambda d: d[:5], lambda d: b"", lambda d: d + b" ", None])
def test_a_truncated_extended_or_missing_file_is_refused_by_name(tmp_path, name, change):
    path = shutil.copytree(VERSION_1, tmp_path / "packed") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(CheckpointError, match=name):
        open_checkpoint(path.parent)


def test_a_damaged_tokeniser_is_refused_before_anything_reads_it(tmp_path):
    packed = shutil.copytree(VERSION_1, tmp_path / "packed")
    flip_bit(packed / "tokenizer.json", 3)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        resolve_model(str(packed), weights=False)


def test_swapped_shards_are_refused(tmp_path):
    packed = shutil.copytree(VERSION_1, tmp_path / "packed")
    first, second = sorted(packed.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(CheckpointError, match=second.name):
        open_checkpoint(packed)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("splitfire.json", b'"version": 1', b'"version": 2'), (PACKED, b'"version":"1"', b'"version":"2"')],
)
def test_a_newer_version_is_refused_as_such(tmp_path, name, old, new):
    path = packed_model(tmp_path, {"w": bf16((4, 4))}) / name
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(CheckpointError, match=f"{name} has packed format version 2.*upgrade"):
        open_checkpoint(path.parent)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("original_name", "../outside", "outside its folder"), ("original_blake3", "0" * 64, "does not restore")],
)
def test_a_well_sealed_manifest_is_still_checked(tmp_path, field, value, message):
    path = packed_model(tmp_path, {"w": bf16((4, 4))}) / "splitfire.json"
    manifest = json.loads(path.read_bytes())
    del manifest["blake3"]
    manifest["weights"][0][field] = value
    sealed = b'",' + json.dumps(manifest)[1:].encode()
    path.write_bytes(b'{"blake3":"' + blake3(sealed).hexdigest().encode() + sealed)
    with pytest.raises(CheckpointError, match=message):
        unpack_folder(path.parent, tmp_path / "restored", quiet)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["original", "packed"]


def test_a_malformed_tile_is_an_error_even_with_a_good_checksum():
    grid = Grid(rows=16, columns=16, width=2, rotated=True, tile_rows=16, tile_columns=16)
    band = np.frombuffer(bf16((16, 16))[2], np.uint8).copy()
    (good,) = encode_band(band, grid)
    (shorter,) = encode_band(band[:-32], grid)
    for bad in (good + b"\0", shorter, good[:264] + bytes(len(good) - 264), *(good[:n] for n in range(len(good)))):
        with pytest.raises(ValueError, match=r"plane|frame|content size"):
            decode_band([memoryview(bad)], grid, band)


def test_a_template_added_after_packing_is_refused(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "packed")
    (folder / "NOTES.txt").write_text("harmless")
    open_checkpoint(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja was added after packing"):
        open_checkpoint(folder)
