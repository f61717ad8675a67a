"""Derives a model's small files from the headers of its GGUF, and refuses whatever could not be served."""

import json
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import astuple

from splitfire.errors import CheckpointError
from splitfire.files import CONFIG, GGUF_TENSORS, TOKENIZER
from splitfire.kv.keys import digest
from splitfire.loading.gguf.architectures import read_architecture, read_config
from splitfire.loading.gguf.header import Source, read_header
from splitfire.loading.gguf.metadata import Metadata
from splitfire.loading.gguf.views import EMBEDDING, ROPE_FACTORS, read_views
from splitfire.loading.gguf.vocabulary import GgufVocabulary

_MAX_ROPE_PAIRS = 1 << 12


class GgufModel:
    """The headers of all of a model's parts."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._name, self._headers = sources[0].name, [read_header(source) for source in sources]
        self._tensors = {name: each for header in self._headers for name, each in header.tensors.items()}
        self._check_parts(sources)
        self._rope_factors = self._read_rope_factors(sources)

    def digest(self) -> bytes:
        """Hashes all that `small_files` depends on."""
        return digest(json.dumps(self._rope_factors).encode(), *(header.digest for header in self._headers))

    def small_files(self) -> dict[str, bytes]:
        metadata = Metadata(self._name, self._headers[0].metadata)
        architecture = read_architecture(metadata)
        if EMBEDDING not in self._tensors:
            raise CheckpointError(f"{self._name} has no tensor {EMBEDDING}")
        config = read_config(metadata, self._tensors, self._rope_factors)
        views = read_views(self._name, architecture, config, self._tensors)
        # The first expert stands for all of its stack.
        types = {name: view.type for name, view in views.items() if not re.search(r"\.experts\.[1-9]", name)}
        vocabulary = GgufVocabulary(metadata, config["vocab_size"])
        parts = [{name: astuple(each) for name, each in header.tensors.items()} for header in self._headers]
        files = {
            CONFIG: config | {"quantization_config": {"quant_method": "gguf", "types": types}},
            TOKENIZER: vocabulary.tokenizer(),
            "tokenizer_config.json": vocabulary.tokenizer_config(),
            "generation_config.json": vocabulary.generation_config(),
            GGUF_TENSORS: {"architecture": architecture, "parts": parts},
        }
        return {
            name: json.dumps(each, ensure_ascii=False, separators=(",", ":")).encode() for name, each in files.items()
        }

    def _check_parts(self, sources: Sequence[Source]) -> None:
        listed, stated = sum(len(header.tensors) for header in self._headers), set()
        for index, (source, header) in enumerate(zip(sources, self._headers, strict=True)):
            keys = Metadata(source.name, header.metadata, "split.")
            number, count = keys.count("no", 0, least=0) + 1, keys.count("count", 1, least=0) or 1
            if (number, count) != (index + 1, len(sources)):
                raise CheckpointError(
                    f"{source.name} holds part {number} of {count}, so its name must end in"
                    f" {f'-{number:05}-of-{count:05}.gguf' if count > 1 else '.gguf, with no part number'}"
                )
            stated.add(keys.count("tensors.count", listed, least=0))
        if stated | {len(self._tensors)} != {listed}:
            raise CheckpointError(
                f"{self._name} does not fit its other parts: their tensors are not those of one model"
            )

    def _read_rope_factors(self, sources: Sequence[Source]) -> list[float]:
        """Reads the one tensor that is a setting: what divides the frequency of each RoPE pair."""
        for source, header in zip(sources, self._headers, strict=True):
            if tensor := header.tensors.get(ROPE_FACTORS):
                if tensor.type != "F32" or len(tensor.shape) > 1 or tensor.shape[0] > _MAX_ROPE_PAIRS:
                    raise CheckpointError(f"{source.name}: {ROPE_FACTORS} must have one F32 value for each RoPE pair")
                data = source.read(tensor.offset, tensor.size_bytes)
                factors = struct.unpack(f"<{tensor.shape[0]}f", data.ljust(tensor.size_bytes, b"\0"))
                if not all(0 < factor < math.inf for factor in factors):
                    raise CheckpointError(f"{source.name} is damaged: {ROPE_FACTORS} must hold positive numbers")
                return list(factors)
        return []
