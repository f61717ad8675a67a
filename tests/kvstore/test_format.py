"""What a later release will find on disk, built here from docs/kv-store.md alone."""

import struct
from pathlib import Path

import numpy as np
from blake3 import blake3
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from splitfire import host
from splitfire.kv import keys
from splitfire.kv.client.arena import Arena
from splitfire.kv.client.codec import BlockCodec
from splitfire.kv.client.pages import Block
from splitfire.services.kvstore.disk_files import BlockFiles
from support.worker_process import FakeModel


def test_a_file_is_written_as_the_fixture_and_the_docs_have_it(tmp_path):
    [fixture] = Path(__file__).parent.glob("format_1/*/6b/6b6579")
    framed = b"SFKV" + struct.pack("<IQ", 1, 7) + b"a block"
    assert fixture.read_bytes() == framed + xxh3_128_digest(b"key" + framed)
    files, arena = BlockFiles(tmp_path / fixture.parts[-3]), Arena(b"arena", host.anonymous_memory(4096, "test"))
    arena.write([(0, 7)], memoryview(b"a block"))
    assert files.write(b"key", 7, arena, [(0, 7)], lambda: True)
    assert (files.home / "6b/6b6579").read_bytes() == fixture.read_bytes()


def test_a_block_is_laid_out_as_the_docs_have_it():
    runner = FakeModel(num_pages=1)
    runner.kv[:, 0, :2] = np.arange(6).reshape(3, 2)
    units = [struct.pack("<2Q", first, first + 1) for first in (0, 2, 4)]
    seed = xxh3_64_intdigest(b"key")
    expected = b"".join(unit + xxh3_64_digest(unit, seed ^ number) for number, unit in enumerate(units))
    assert bytes(BlockCodec(runner.group_pages).encode(Block(b"key", 0, 2))) == expected, (
        "another layout needs new numerics"
    )


def test_keys_stay_the_same_until_the_numerics_version_changes():
    def hashed(*fields):
        return blake3(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()

    start = keys.chain_start(keys.cache_root("weights", "config", "bf16", "7"), b"salt")
    assert start == hashed(b"namespace", hashed(b"weights", b"config", b"bf16", b"7"), b"salt")
    first = hashed(b"block", start, np.arange(32, dtype="<i4").tobytes())
    assert keys.full_block_keys(start, range(40)) == [first]
    assert [keys.group_key(first, group) for group in (0, 1)] == [first, hashed(b"group", first, b"\1\0\0\0")]
