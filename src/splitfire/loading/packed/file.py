"""One packed safetensors file: a table of tiles, the original file's header, and the tiles."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from blake3 import blake3
from xxhash import xxh3_64_intdigest

from splitfire.files import MANIFEST, damaged, parse_json
from splitfire.loading.packed.manifest import FORMAT, VERSION, PackedMember, check_version
from splitfire.loading.packed.tiles import Grid, TileSize, decode_band, encode_band
from splitfire.loading.tensor_file import DTYPES, Bytes, Header, TensorFile, TensorInfo
from splitfire.loading.threads import ordered_map

_TABLE, _ORIGINAL_HEADER, _TILES = "tile_table", "original_header", "tiles"
_TABLE_ROW_BYTES = 16
_MAX_TILE_ELEMENTS = 1 << 24


class PackedFile:
    """Reads a packed file as if it were the original. Each tile is checked against its checksum as it is read."""

    def __init__(self, folder: Path, member: PackedMember) -> None:
        self.path = folder / member.name
        self._file = file = TensorFile(self.path)
        self.status = file.status
        metadata, parts = file.header.metadata, file.header.tensors
        check_version(self.path, metadata.get("format"), metadata.get("version"))
        if set(parts) != {_TABLE, _ORIGINAL_HEADER, _TILES}:
            raise damaged(self.path, "it does not hold the parts of a packed file")
        table, original = (file.read(name, 0, parts[name].size_bytes).tobytes() for name in (_TABLE, _ORIGINAL_HEADER))
        if blake3(file.header.raw + table + original).hexdigest() != member.head_blake3:
            raise damaged(self.path, f"its checksum does not match the one in {MANIFEST}")
        self.header = _parse_original_header(self.path, original)

        size = self._tile_size()
        self._grids = {name: Grid.of(info, size) for name, info in self.header.tensors.items()}
        self._first_tile: dict[str, int] = {}
        count = 0
        for name, grid in self._grids.items():
            self._first_tile[name] = count
            count += grid.bands * grid.band_tiles
        if len(table) != count * _TABLE_ROW_BYTES:
            raise damaged(self.path, "its table does not list every tile")
        ends, self._checksums = np.frombuffer(table, "<u8").reshape(count, 2).T
        self._bounds = np.insert(ends, 0, 0)  # tile i lies between bounds i and i + 1
        if self._bounds[-1] != parts[_TILES].size_bytes or np.any(self._bounds[1:] <= self._bounds[:-1]):
            raise damaged(self.path, "its table does not match its tiles")

    def _tile_size(self) -> TileSize:
        metadata = self._file.header.metadata
        try:
            size = TileSize(int(metadata["tile_columns"]), int(metadata["tile_elements"]))
        except (KeyError, TypeError, ValueError):
            raise damaged(self.path, "it does not give the size of its tiles") from None
        if not 0 < size.columns <= size.elements <= _MAX_TILE_ELEMENTS:
            raise damaged(self.path, "the size of its tiles is out of range")
        return size

    def read(self, name: str, start: int, end: int) -> Bytes:
        data = np.empty(end - start, np.uint8)
        band_bytes = self._grids[name].band_bytes
        for band in range(start // band_bytes, -(-end // band_bytes)) if start < end else ():
            offset = band * band_bytes
            piece = self.read_band(name, band)[max(start - offset, 0) : end - offset]
            data[max(offset - start, 0) :][: piece.size] = piece
        return data

    def chunks(self, name: str) -> Iterator[Bytes]:
        return (self.read_band(name, band) for band in range(self._grids[name].bands))

    def original_bytes(self) -> Iterator[memoryview]:
        """Yields the whole file that was packed."""
        yield memoryview(self.header.raw)
        for band in ordered_map(lambda place: self.read_band(*place), _bands(self._grids)):
            yield band.data

    def read_band(self, name: str, band: int) -> Bytes:
        grid = self._grids[name]
        first = self._first_tile[name] + band * grid.band_tiles
        bounds = self._bounds[first : first + grid.band_tiles + 1].tolist()
        stored = self._file.read(_TILES, bounds[0], bounds[-1]).data
        tiles = [stored[bounds[i] - bounds[0] : bounds[i + 1] - bounds[0]] for i in range(grid.band_tiles)]
        if list(map(xxh3_64_intdigest, tiles)) != self._checksums[first : first + len(tiles)].tolist():
            raise damaged(self.path, f"a checksum of tensor {name!r} does not match")
        start, end = grid.band_range(band)
        data = np.empty(end - start, np.uint8)
        try:
            decode_band(tiles, grid, data)
        except ValueError as error:
            raise damaged(self.path, f"tensor {name!r} cannot be decoded: {error}") from None
        return data


def _parse_original_header(path: Path, raw: bytes) -> Header:
    """Parses the header that a packed file stores, by the rules of docs/packed-weights.md.

    The safetensors library cannot: it needs the whole file, and refuses dtypes and metadata that version 1 allows.
    """
    entries = parse_json(path, raw[8:])
    entries.pop("__metadata__", None)
    tensors = [(name, _parse_entry(path, name, entry)) for name, entry in entries.items()]
    tensors.sort(key=lambda item: (item[1].offset, item[1].size_bytes, item[0]))
    return Header(raw, {}, dict(tensors))


def _parse_entry(path: Path, name: str, entry: object) -> TensorInfo:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end))
            and start <= end
            and (dtype not in DTYPES or math.prod(shape) * DTYPES[dtype][0] == end - start)
        ):
            return TensorInfo(dtype, tuple(shape), start, end - start)
    raise damaged(path, f"the original header's entry for {name!r} is malformed")


def write_packed_file(
    source: TensorFile, target: BinaryIO, size: TileSize, advance: Callable[[int], None]
) -> tuple[str, str, dict[str, int]]:
    """Packs `source`. Returns its hash, the hash of the new file's head, and each tensor's packed size in bytes."""
    original = source.header.raw
    grids = {name: Grid.of(info, size) for name, info in source.header.tensors.items()}
    count = sum(grid.bands * grid.band_tiles for grid in grids.values())
    # The head is written last, so a file that was cut short has none. Tiles never grow, which bounds its length.
    header_bytes = len(_header(size, count, len(original), source.header.file_bytes))
    header_bytes += -header_bytes % 8
    target.seek(8 + header_bytes + count * _TABLE_ROW_BYTES + len(original))

    def encode(place: tuple[str, int]) -> tuple[str, Bytes, list[bytes]]:
        name, band = place
        data = source.read(name, *grids[name].band_range(band))
        return name, data, encode_band(data, grids[name])

    original_hash, table, end = blake3(original), bytearray(), 0
    packed_bytes = dict.fromkeys(grids, 0)
    advance(len(original))
    for name, data, tiles in ordered_map(encode, _bands(grids)):
        original_hash.update(data.data)
        for tile in tiles:
            end += target.write(tile)
            table += end.to_bytes(8, "little") + xxh3_64_intdigest(tile).to_bytes(8, "little")
            packed_bytes[name] += len(tile) + _TABLE_ROW_BYTES
        advance(data.size)

    header = _header(size, count, len(original), end).ljust(header_bytes)
    head = header_bytes.to_bytes(8, "little") + header + table + original
    target.seek(0)
    target.write(head)
    return original_hash.hexdigest(), blake3(head).hexdigest(), packed_bytes


def _bands(grids: dict[str, Grid]) -> Iterator[tuple[str, int]]:
    return ((name, band) for name, grid in grids.items() for band in range(grid.bands))


def _header(size: TileSize, tiles: int, original_header_bytes: int, tile_bytes: int) -> bytes:
    table_end = tiles * _TABLE_ROW_BYTES
    head_end = table_end + original_header_bytes
    metadata = {"format": FORMAT, "version": VERSION, "tile_columns": size.columns, "tile_elements": size.elements}
    entries = {
        "__metadata__": {key: str(value) for key, value in metadata.items()},
        _TABLE: {"dtype": "U64", "shape": [tiles, 2], "data_offsets": [0, table_end]},
        _ORIGINAL_HEADER: {"dtype": "U8", "shape": [original_header_bytes], "data_offsets": [table_end, head_end]},
        _TILES: {"dtype": "U8", "shape": [tile_bytes], "data_offsets": [head_end, head_end + tile_bytes]},
    }
    return json.dumps(entries, separators=(",", ":")).encode()
