"""The Triton back end: on a GPU if there is one, else in the interpreter, and on meta tensors at any size."""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from splitfire.config import NO_LORA, KvCacheDtype, ParallelLayout
from splitfire.engine.lora_shard import LoraShard
from splitfire.kernels.batch import Batch
from splitfire.kernels.cuda.backend import TritonKernels
from splitfire.kernels.cuda.encoding import sections
from splitfire.kernels.cuda.jit.numbers import INTERPRETED
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.tuning.problems import UNABSORBED, LatentPrefill, Winner
from splitfire.kernels.formats import format_name
from splitfire.kernels.integers import GGUF_FORMATS
from splitfire.kernels.interface import Matrix
from splitfire.kv.keys import blocks_for
from splitfire.loading.loader import Weights
from splitfire.models.decoder import Decoder, allocate_caches
from splitfire.models.families import read_spec
from splitfire.models.rounding import Rounding
from splitfire.models.shard import Shard, list_weights
from splitfire.planning.stages import cut_model
from support.published import KIMI, QWEN3_5, SCOUT, write_config

DEVICE = "cpu" if INTERPRETED.value else "cuda:0"
STAND_INS = Path(__file__).with_name("stand_ins")
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}  # that one program may have
TOKENS, SEQUENCES, CONTEXT = 2048, 128, 8192
LLAMA = {
    "model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
}  # fmt: skip
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPT_OSS = {  # the 20b
    "model_type": "gpt_oss", "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880,
    "num_attention_heads": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "max_position_embeddings": 131_072,
    "quantization_config": {"quant_method": "mxfp4"},
}  # fmt: skip
GEMMA4 = {  # the 26B
    "model_type": "gemma4_text", "vocab_size": 262_144, "hidden_size": 2816, "intermediate_size": 2112,
    "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "head_dim": 256,
    "global_head_dim": 512, "attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
    "moe_intermediate_size": 704, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
    "sliding_window": 1024, "max_position_embeddings": 262_144,
}  # fmt: skip
# A config, enough layers to have one of each kind before the last, and the ranks that it is served on.
PUBLISHED = {
    "llama": (LLAMA, 2, ParallelLayout()),
    "llama-fp8": (LLAMA | {"quantization_config": FP8}, 2, ParallelLayout()),
    "scout": (SCOUT, 4, ParallelLayout(2)),
    "kimi": (KIMI, 3, ParallelLayout(8, 1, True)),
    "qwen3.5": (QWEN3_5, 5, ParallelLayout()),
    "gpt-oss": (GPT_OSS, 3, ParallelLayout()),
    "gemma4": (GEMMA4, 7, ParallelLayout()),
}
# With these, every kind of matmul and attention is launched.
VARIANTS = {
    "llama-int4": (
        LLAMA | {"quantization_config": KIMI["text_config"]["quantization_config"] | {"ignore": []}},
        2,
        ParallelLayout(),
    ),
    "scout-fp8": (SCOUT | {"quantization_config": FP8}, 4, ParallelLayout(2)),
    **{
        f"scout-rounded-{bits}": (
            SCOUT | {"quantization_config": Rounding(f"int{bits}").stored_config()},
            4,
            ParallelLayout(2),
        )
        for bits in (4, 8)
    },
    # One GGUF type for each way of reading codes and scales.
    **{f"scout-{name}": (SCOUT, 4, ParallelLayout(2)) for name in ("Q4_0", "IQ4_NL", "Q4_K", "Q5_1", "Q6_K")},
    **{f"heads-of-{width}": (LLAMA | {"head_dim": width}, 2, ParallelLayout()) for width in (64, 96)},
}
# Each is a start and a length for every sequence.
STEPS = [
    [(700, 1)],
    [(8191, 1)] * 3,
    [(31, 1)] * 17,
    [(8000, 1)] * SEQUENCES,
    [(0, 7)],
    [(5, 3), (100, 300)],
    [(0, 1025)],
    [(64, 1)] * 30 + [(4096, 1501)],
    [(0, TOKENS)],
]


class AbsentPeers:
    """Notes the values that each all-to-all would bring."""

    rank = 0

    def __init__(self, size):
        self.size, self.exchanged = size, []

    def all_gather(self, own, everyone):
        assert everyone.shape == (self.size, *own.shape)

    def all_reduce(self, values):
        assert values.is_contiguous()

    def all_to_all(self, own, theirs):
        assert own.shape == theirs.shape
        self.exchanged.append((self.size - 1) * own.shape[1])


class FrozenLaunches:
    """Like a graph, it repeats launches with the grids, addresses and numbers that they had when it was captured."""

    def capture(self, launch):
        frozen, real = [], Launcher.__call__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Launcher, "__call__", lambda *args, **options: frozen.append(partial(real, *args, **options)))
            launch()
        return lambda: [each() for each in frozen]


class Unabsorbing:
    """Stands in for a tuner. The unabsorbed form of MLA wins, and all else keeps its default."""

    def tune(self, *_, **__):
        return lambda problem, _: Winner("absorbed", UNABSORBED) if isinstance(problem, LatentPrefill) else None


def meta_matrix(shape, encoding, whole_rows=None):
    size = sections(shape, encoding)[-1].start + 4 * (encoding == "packed") + 1
    return Matrix(Stack.within(torch.empty(size, dtype=torch.uint8, device="meta"), shape, encoding, whole_rows), shape)


@dataclass
class MetaRank:
    shard: object
    kernels: TritonKernels
    batch: Batch
    decoder: Decoder
    peers: AbsentPeers
    caches: list
    loras: dict

    def fill(self, runs):
        """Each run is a start and a length, and its last row needs logits."""
        batch, ends = self.batch, np.cumsum([length for _, length in runs])
        batch.tokens.positions[: ends[-1]] = np.concatenate([start + np.arange(length) for start, length in runs])
        batch.tokens.sequences[: ends[-1]] = np.repeat(range(len(runs)), [length for _, length in runs])
        batch.tokens.count[0], batch.outputs.count[0], batch.output_rows[: len(runs)] = ends[-1], len(runs), ends - 1
        batch.outputs.positions[: len(runs)] = batch.tokens.positions[ends - 1]
        batch.outputs.sequences[: len(runs)] = range(len(runs))


def meta_rank(name, encoding="packed", layout=None, kv_dtype=KvCacheDtype.AUTO, lora=NO_LORA):
    """The first rank of a published model, with fewer layers. `encoding` is that of its unquantised matrices."""
    config, layers, usual = (PUBLISHED | VARIANTS)[name]
    layout, gguf = layout or usual, GGUF_FORMATS.get(name.partition("-")[2])
    with tempfile.TemporaryDirectory() as folder:
        shard = cut_model(read_spec(write_config(Path(folder), config, num_hidden_layers=layers)), layout, kv_dtype)[0]
    kernels, peers, matrices, vectors = TritonKernels("meta", encoding == "packed"), AbsentPeers(layout.tp), {}, {}
    whole = {weight.name: weight.matrix for weight in list_weights(Shard.whole(shard.spec))}
    for weight in list_weights(shard):
        if weight.matrix is None:
            vectors[weight.name] = torch.empty(weight.width, device="meta")
        else:
            shape = replace(weight.matrix, integers=gguf) if gguf else weight.matrix
            plain = "float32" if weight.dtype == "F32" else encoding
            own = format_name(shape) if shape.quantisation or shape.integers else plain
            matrices[weight.name] = meta_matrix(shape, own, whole[weight.name].rows)
    kernels.join(peers, TOKENS, shard.spec.hidden)
    batch = Batch(TOKENS, SEQUENCES, SEQUENCES, blocks_for(CONTEXT), len(shard.group_layers))
    caches = allocate_caches(shard, kernels, [100_000] * len(shard.page_shapes))
    loras = LoraShard(shard, kernels, lora).stacks
    decoder = Decoder(shard, kernels, Weights(matrices, vectors, 0, ""), caches, batch, CONTEXT, loras)
    return MetaRank(shard, kernels, batch, decoder, peers, caches, loras)
