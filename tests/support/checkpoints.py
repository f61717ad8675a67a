"""Small checkpoints, written without the product's code. A tensor is (dtype, shape, bytes)."""

import json

import numpy as np


def bf16(shape, seed=0):
    """Normally distributed, as real weights are."""
    values = np.random.default_rng(seed).normal(0, 0.02, shape).astype("<f4")
    return "BF16", tuple(shape), (values.reshape(-1).view("<u4") >> 16).astype("<u2").tobytes()


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header, sort_keys=True).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(data for _, _, data in tensors.values()))


def write_model(folder, tensors, shards=1):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        write_safetensors(folder / shard, {name: tensors[name] for name in tensors if places[name] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(path, offset, bit=0):
    """In place, so that the file keeps its inode and size. A second call undoes it."""
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        value = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([value ^ 1 << bit]))


def version_1_tensors():
    """What tests/weights/version_1 holds: arithmetic, so that no random generator's release can change it."""
    mixed = np.arange(1, 2001, dtype="<u8") ** 3 * 2654435761 >> 11
    weights = (mixed & 0x807F | (120 + mixed % 3) << 7).astype("<u2")
    return {
        "matrix": ("BF16", (21, 37), weights[:777].tobytes()),
        "experts": ("BF16", (2, 5, 18), weights[777:957].tobytes()),
        "norm": ("F32", (300,), (weights[1000:1300].astype("<u4") << 16).tobytes()),
        "half": ("F16", (8, 16), weights[1300:1428].tobytes()),
        "double": ("F64", (40,), np.arange(-20, 20, dtype="<f8").tobytes()),
        "positions": ("I64", (1, 40), np.arange(-20, 20, dtype="<i8").tobytes()),
        "noise": ("U8", (5, 7), mixed[1500:1535].astype("u1").tobytes()),
        "nibbles": ("F4", (6, 100), bytes([0x21, 0x43, 0x21]) * 100),
        "scalar": ("F32", (), np.float32(-1.5).tobytes()),
        "empty": ("BF16", (0, 4), b""),
    }
