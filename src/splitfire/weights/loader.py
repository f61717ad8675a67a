"""Turns a checkpoint's tensors into the decoder's weights, in a back end's format, by way of the cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.kernels.batch import DeviceArray
from splitfire.kernels.interface import Bytes, Kernels, Matrix
from splitfire.spec.keys import digest
from splitfire.spec.model import ModelSpec
from splitfire.spec.tensors import Arrangement, MatrixShape, Weight, list_weights
from splitfire.weights.cache import cached_blobs
from splitfire.weights.checkpoint import Checkpoint
from splitfire.weights.threads import ordered_map

_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Weights:
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, DeviceArray]
    size_bytes: int
    digest: str  # of the checkpoint


def match_weights(checkpoint: Checkpoint, spec: ModelSpec) -> list[Weight]:
    """The spec's weights, checked: native code trusts their shapes, and a tensor left out would be a wrong answer."""
    folder = checkpoint.folder
    # As in `transformers`, a stored head wins over tie_word_embeddings.
    wanted = list_weights(replace(spec, tied_head=False) if "lm_head.weight" in checkpoint.tensors else spec)
    shapes = {name: shape for weight in wanted for name, shape in weight.tensors.items()}
    for name, shape in shapes.items():
        if (info := checkpoint.tensors.get(name)) is None:
            raise CheckpointError(f"{folder} has no tensor {name}, which its config.json calls for")
        if info.shape != shape:
            raise CheckpointError(f"{folder}: {name} has shape {info.shape}, but config.json implies {shape}")
        if info.dtype not in _DTYPES:
            raise CheckpointError(f"{folder}: {name} is {info.dtype}, not one of {', '.join(_DTYPES)}")
    drafts = tuple(f"model.layers.{len(spec.layers) + index}." for index in range(spec.draft_layers))
    for name in sorted(checkpoint.tensors.keys() - shapes.keys()):
        if name.startswith(("model.", "lm_head.")) and not name.startswith(drafts) and ".rotary_emb." not in name:
            raise CheckpointError(f"{folder} has the tensor {name}, which its config.json does not call for")
    return wanted


def expected_bytes(checkpoint: Checkpoint, wanted: Sequence[Weight], kernels: Kernels) -> int:
    infos = [checkpoint.tensors[name] for name in {name for weight in wanted for name in weight.tensors}]
    return sum(math.prod(info.shape) * kernels.weight_bits(info.dtype) for info in infos) // 8


def load_weights(checkpoint: Checkpoint, wanted: Sequence[Weight], kernels: Kernels, cache_bytes: int) -> Weights:
    def encode(weight: Weight) -> tuple[str, Bytes]:
        values = _joined([checkpoint.read(name) for name in weight.tensors])
        if weight.matrix is None:
            return weight.name, values.astype(np.float32).view(np.uint8)
        return weight.name, kernels.encode(_arranged(values, weight.matrix, weight.arrangement), weight.matrix)

    def build() -> Iterator[tuple[str, Bytes]]:
        yield from ordered_map(encode, wanted)

    content = checkpoint.digest()
    key = digest(content.encode(), kernels.matrix_format.encode(), repr(wanted).encode())
    blobs = cached_blobs(key, build, cache_bytes, expected_bytes(checkpoint, wanted, kernels))
    return Weights(
        matrices={each.name: kernels.matrix(blobs[each.name], each.matrix) for each in wanted if each.matrix},
        vectors={each.name: kernels.constant(blobs[each.name].view(np.float32)) for each in wanted if not each.matrix},
        size_bytes=sum(blob.size for blob in blobs.values()),
        digest=content,
    )


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _arranged(values: NDArray[Any], shape: MatrixShape, arrangement: Arrangement) -> NDArray[Any]:
    """[count, rows, inputs]."""
    stack = values.reshape(shape.count, -1, values.shape[-1])
    match arrangement:
        case Arrangement.AS_STORED:
            return stack
        case Arrangement.TRANSPOSED:
            return stack.swapaxes(1, 2)
        case Arrangement.HEAD_KEYS:
            return stack[:, : shape.inputs].swapaxes(1, 2)
        case Arrangement.HEAD_VALUES:
            return stack[:, -shape.rows :]
