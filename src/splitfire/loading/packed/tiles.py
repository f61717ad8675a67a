"""How the packed format cuts a tensor into tiles, and codes one tile. docs/packed-weights.md specifies both."""

import math
from dataclasses import dataclass

import numpy as np
import zstandard

from splitfire.loading.tensor_file import Bytes, TensorInfo

# Rotating these left by one bit moves the sign out of the way, so that the top byte starts with the exponent.
_ROTATED_DTYPES = ("BF16", "F16", "F32", "F64")
# Exponents hardly repeat in runs. With its match finder all but off, zstd is a fast Huffman coder.
_ZSTD = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6)


@dataclass(frozen=True)
class TileSize:
    columns: int = 256
    elements: int = 65536


@dataclass(frozen=True)
class Grid:
    """A tensor seen as a matrix of `width`-byte elements. A band is one row of tiles."""

    rows: int
    columns: int
    width: int
    rotated: bool
    tile_rows: int
    tile_columns: int

    @staticmethod
    def of(info: TensorInfo, size: TileSize) -> "Grid":
        count = math.prod(info.shape)
        if count and info.size_bytes in (count, 2 * count, 4 * count, 8 * count):
            width, columns = info.size_bytes // count, info.shape[-1] if len(info.shape) > 1 else 1
        else:  # empty, or with elements that are not whole bytes
            width, columns = 1, 1
        tile_columns = min(columns, size.columns)
        rows = info.size_bytes // (columns * width)
        return Grid(rows, columns, width, info.dtype in _ROTATED_DTYPES, size.elements // tile_columns, tile_columns)

    @property
    def bands(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def band_tiles(self) -> int:
        return -(-self.columns // self.tile_columns)

    @property
    def band_bytes(self) -> int:
        return self.tile_rows * self.columns * self.width

    def band_range(self, band: int) -> tuple[int, int]:
        """Returns where a band starts and ends among the tensor's bytes."""
        return band * self.band_bytes, min((band + 1) * self.band_bytes, self.rows * self.columns * self.width)

    def tiles(self, band: Bytes) -> list[Bytes]:
        """Returns a band's tiles as views of its bytes, each [rows, columns * width]."""
        matrix = band.reshape(-1, self.columns * self.width)
        step = self.tile_columns * self.width
        return [matrix[:, start : start + step] for start in range(0, matrix.shape[1], step)]


def encode_band(band: Bytes, grid: Grid) -> list[bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
    return [_encode_tile(tile, grid, compressor) for tile in grid.tiles(band)]


def decode_band(stored: list[memoryview], grid: Grid, band: Bytes) -> None:
    """Decodes the stored tiles into `band`. Raises ValueError for a tile that is malformed."""
    decompressor = zstandard.ZstdDecompressor()
    for data, tile in zip(stored, grid.tiles(band), strict=True):
        try:
            _decode_tile(data, grid, decompressor, tile)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None


def _encode_tile(tile: Bytes, grid: Grid, compressor: zstandard.ZstdCompressor) -> bytes:
    values = tile.view(f"<u{grid.width}")
    if grid.rotated:
        values = (values << 1) | (values >> (8 * grid.width - 1))
    parts = []
    for index in range(grid.width):
        plane = (values >> (8 * index)).astype(np.uint8).tobytes()
        shorter = min(plane, compressor.compress(plane), key=len)
        parts += [len(shorter).to_bytes(4, "little"), shorter]
    return b"".join(parts) if sum(map(len, parts)) < tile.size else tile.tobytes()


def _decode_tile(data: memoryview, grid: Grid, decompressor: zstandard.ZstdDecompressor, tile: Bytes) -> None:
    if len(data) == tile.size:
        tile[:] = np.frombuffer(data, np.uint8).reshape(tile.shape)
        return
    target = tile.view(f"<u{grid.width}")
    values = np.zeros(target.size, target.dtype)
    for index in range(grid.width):
        length = int.from_bytes(data[:4], "little")
        plane, data = data[4 : 4 + length], data[4 + length :]
        if len(plane) != length:
            raise ValueError("a plane runs past the end of its tile")
        if length != target.size:
            if zstandard.frame_content_size(plane) != target.size:
                raise ValueError("a plane has the wrong size")
            plane = memoryview(decompressor.decompress(plane))
        values |= np.frombuffer(plane, np.uint8).astype(target.dtype) << (8 * index)
    if data:
        raise ValueError("a tile has bytes after its last plane")
    if grid.rotated:
        values = (values >> 1) | (values << (8 * grid.width - 1))
    target[:] = values.reshape(target.shape)
