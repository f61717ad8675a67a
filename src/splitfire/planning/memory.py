"""All the memory that a rank holds. The engine allocates by this list, and `splitfire plan` adds it up."""

from collections.abc import Iterable
from dataclasses import dataclass

from splitfire.config import MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.formats import FLOAT_BYTES, WAVE_ROWS, Backend, Storage
from splitfire.kv.keys import blocks_for
from splitfire.models.shard import Shard
from splitfire.models.spec import ExpertMlp, GroupedAttention, LatentAttention, LayerSpec, ModelSpec
from splitfire.models.tensors import Weight, list_weights

GATHERED_ROWS = 16  # of whole logits, which the last stage's first rank collects at a time for sampling
RUNTIME_BYTES = 1536 * MIB  # an estimate of what the CUDA context, NCCL and graphs take on each GPU
_REDUCED_BYTES = 1 << 20
_INDEX_BYTES = 4


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int  # and rows of logits
    context_tokens: int

    @classmethod
    def within(cls, tokens: int, max_num_seqs: int, context_tokens: int) -> "StepLimits":
        return cls(tokens, min(max_num_seqs, tokens), context_tokens)


@dataclass(frozen=True)
class ShardMemory:
    weight_bytes: int
    workspace_bytes: int
    page_bytes: int  # every rank of a worker has the same number of pages

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.workspace_bytes


@dataclass(frozen=True)
class GpuMemory:
    gpu: int
    total_bytes: int
    free_bytes: int  # others may be using some too
    tensor_bytes: int  # what this process's allocator holds


def context_length(config: WorkerConfig, spec: ModelSpec) -> int:
    if config.max_model_len is not None and config.max_model_len > spec.max_positions:
        raise ConfigError(f"--max-model-len {config.max_model_len} is above the model's limit of {spec.max_positions}")
    return config.max_model_len or spec.max_positions


def shard_memory(shard: Shard, storage: Storage, limits: StepLimits) -> ShardMemory:
    return ShardMemory(
        weight_bytes(list_weights(shard), storage),
        sum(workspace_parts(shard, storage, limits).values()),
        storage.page_bytes(shard.kv),
    )


def weight_bytes(weights: Iterable[Weight], storage: Storage) -> int:
    return sum(
        storage.matrix_bytes(weight.matrix, weight.dtype) if weight.matrix else weight.width * FLOAT_BYTES
        for weight in weights
    )


def workspace_parts(shard: Shard, storage: Storage, limits: StepLimits) -> dict[str, int]:
    """The bytes of all that is neither a weight nor KV. Stages pass the residual stream on from its own buffer."""
    spec, tp, layers, widths = shard.spec, shard.shape.tp, _kinds_of_layer(shard), workspace_widths(shard)
    outputs = limits.sequences if shard.is_last else 0
    gathered = min(outputs, GATHERED_ROWS) if tp > 1 and shard.tp_rank == 0 else 0
    temperatures = {layer.attention.temperature for layer in layers if isinstance(layer.attention, GroupedAttention)}
    page_tables = len(shard.group_layers) * limits.sequences * blocks_for(limits.context_tokens)
    if storage.backend is Backend.GPU:
        reduction_bytes = gpu_layout.reduction_bytes(tp, limits.tokens, spec.hidden)
        scratch_bytes = gpu_layout.scratch_bytes(shard, limits.tokens, limits.sequences, limits.context_tokens)
    else:
        reduced_rows = (1 + tp) * round_rows(limits.tokens, spec.hidden) if tp > 1 else 0  # fewer in shared memory
        reduction_bytes = reduced_rows * spec.hidden * FLOAT_BYTES
        scratch_bytes = _scratch_bytes(shard, widths, limits.tokens)
    return {
        "activations": (limits.tokens + outputs) * sum(map(storage.row_bytes, widths.values())),
        "logits": outputs * storage.row_bytes(len(shard.tokens)) + gathered * storage.row_bytes(spec.vocab_size),
        "positions": limits.context_tokens * (spec.rope.width + len(temperatures - {None})) * FLOAT_BYTES,
        "batch": (page_tables + 3 * (limits.tokens + limits.sequences)) * _INDEX_BYTES,
        "reductions": reduction_bytes,
        "scratch": scratch_bytes,
    }


def round_rows(max_rows: int, width: int) -> int:
    """Ranks add up this many rows at a time, which keeps the buffers small and in the cache."""
    return min(max_rows, max(1, _REDUCED_BYTES // (FLOAT_BYTES * width)))


def workspace_widths(shard: Shard) -> dict[str, int]:
    """The values in one row of each buffer. Layers take turns, so the widest use counts."""
    widths = dict.fromkeys(("residual", "normed", "delta"), shard.spec.hidden)
    for layer in _kinds_of_layer(shard):
        for name, width in _layer_widths(shard, layer).items():
            widths[name] = max(widths.get(name, 0), width)
    return widths


def _kinds_of_layer(shard: Shard) -> list[LayerSpec]:
    return list(dict.fromkeys(shard.spec.layers[index] for index in shard.layers))


def _scratch_bytes(shard: Shard, widths: dict[str, int], tokens: int) -> int:
    """The inputs of the widest product, and the results of experts. The reference is allowed the native kernels'."""
    storage, hidden, results = Storage(), shard.spec.hidden, 0
    staged = tokens * max(storage.staged_bytes(widths.get(name, 0)) for name in ("normed", "attended", "gated"))
    for layer in _kinds_of_layer(shard):
        if isinstance(layer.mlp, ExpertMlp):
            rows, columns = min(tokens * layer.mlp.routing.top_k, WAVE_ROWS), len(shard.expert_columns(layer.mlp))
            staged = max(staged, rows * storage.staged_bytes(max(hidden, columns)))
            results = max(results, rows * (columns + hidden) * FLOAT_BYTES)
    return staged + results


def _layer_widths(shard: Shard, layer: LayerSpec) -> dict[str, int]:
    attention, mlp, heads = layer.attention, layer.mlp, len(shard.heads)
    if isinstance(attention, LatentAttention):
        latent = attention.kv_rank + attention.rope_width
        queries = heads * (attention.plain_width + attention.rope_width)
        widths = {
            "qkv": (attention.query_rank or queries) + latent,
            "latent_queries": heads * latent,
            "attended": heads * attention.kv_rank,
            "values": heads * attention.value_width,
        }
        if attention.query_rank:
            widths["queries"] = queries
    else:
        widths = {
            "qkv": (heads + 2 * len(shard.kv_heads)) * attention.head_width,
            "attended": heads * attention.head_width,
        }
    if isinstance(mlp, ExpertMlp):
        widths |= {"scores": mlp.routing.experts, "choices": 2 * mlp.routing.top_k}
    if dense := mlp.shared if isinstance(mlp, ExpertMlp) else mlp:
        widths["gated"] = len(shard.columns(dense.width))
    return widths
