"""A reader of the packed format that follows docs/packed-weights.md and shares no code with the product."""

import json
import math

import numpy as np
import zstandard
from blake3 import blake3
from safetensors import safe_open
from xxhash import xxh3_64_intdigest


def read_folder(folder):
    """The original files, by name."""
    text = (folder / "splitfire.json").read_bytes()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["version"]) == ("splitfire-packed", 1)
    assert text[:11] == b'{"blake3":"'
    assert text[11:75].decode() == blake3(text[75:]).hexdigest()
    files = {copy["original_name"]: (folder / copy["name"]).read_bytes() for copy in manifest["copies"]}
    for member in manifest["weights"]:
        file = File(folder / member["name"])
        whole = (folder / member["name"]).read_bytes()
        assert blake3(whole[: len(whole) - len(file.tiles)]).hexdigest() == member["head_blake3"]
        files[member["original_name"]] = file.header + b"".join(file.matrix(name).tobytes() for name in file.layout)
    for member in manifest["weights"] + manifest["copies"]:
        assert blake3(files[member["original_name"]]).hexdigest() == member["original_blake3"]
    return files


class File:
    def __init__(self, path):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            self.table = file.get_tensor("tile_table").tolist()
            self.header = file.get_tensor("original_header").tobytes()
            self.tiles = file.get_tensor("tiles").tobytes()
        assert (metadata["format"], metadata["version"]) == ("splitfire-packed", "1")
        entries = json.loads(self.header[8:])
        entries.pop("__metadata__", None)
        self.layout, self.tiles_decoded, index = {}, 0, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            size, count = entry["data_offsets"][1] - entry["data_offsets"][0], math.prod(entry["shape"])
            if size == 0:
                continue
            width, columns = 1, 1
            if size / count in (1, 2, 4, 8):
                width, columns = size // count, entry["shape"][-1] if len(entry["shape"]) >= 2 else 1
            rows = size // (width * columns)
            wide = min(columns, int(metadata["tile_columns"]))
            high = int(metadata["tile_elements"]) // wide
            places = []
            for top in range(0, rows, high):
                for left in range(0, columns, wide):
                    places.append((index, slice(top, top + high), slice(left, left + wide)))
                    index += 1
            self.layout[name] = entry["dtype"], width, (rows, columns), places
        assert index == len(self.table)

    def matrix(self, name, start=0, stop=1 << 62):
        """A range of columns."""
        dtype, width, shape, places = self.layout[name]
        matrix = np.zeros(shape, f"<u{width}")
        for index, rows, columns in places:
            if columns.start < stop and start < columns.stop:
                tile = matrix[rows, columns]
                tile[:] = self._tile(index, dtype, width, tile.size).reshape(tile.shape)
        return matrix[:, start:stop]

    def _tile(self, index, dtype, width, n):
        self.tiles_decoded += 1
        end, checksum = self.table[index]
        stored = self.tiles[self.table[index - 1][0] if index else 0 : end]
        assert xxh3_64_intdigest(stored) == checksum
        if len(stored) == n * width:
            return np.frombuffer(stored, f"<u{width}")
        assert len(stored) < n * width
        planes = []
        for _ in range(width):
            length = int.from_bytes(stored[:4], "little")
            plane, stored = stored[4 : 4 + length], stored[4 + length :]
            planes.append(np.frombuffer(plane if length == n else zstandard.decompress(plane), "u1"))
        assert not stored
        codes = np.stack(planes, axis=1).view(f"<u{width}")
        return codes >> 1 | codes << 8 * width - 1 if dtype in ("BF16", "F16", "F32", "F64") else codes
