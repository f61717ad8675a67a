"""Every activation buffer that the decoder needs. The runner allocates exactly this list."""

from splitfire.spec.model import ExpertMlp, LatentAttention, LayerSpec, ModelSpec
from splitfire.spec.shards import Shard

ACTIVATION_BYTES = 4


def workspace_widths(shard: Shard | ModelSpec) -> dict[str, int]:
    """The values in one row of each buffer. Layers take turns, so the widest use counts."""
    shard = shard if isinstance(shard, Shard) else Shard.whole(shard)
    widths = dict.fromkeys(("residual", "normed", "delta"), shard.spec.hidden)
    for layer in dict.fromkeys(shard.spec.layers[index] for index in shard.layers):
        for name, width in _layer_widths(shard, layer).items():
            widths[name] = max(widths.get(name, 0), width)
    return widths


def workspace_bytes(spec: ModelSpec, max_tokens: int, max_outputs: int) -> int:
    """One workspace for a step's tokens, and one with logits for the rows that need them."""
    row = sum(workspace_widths(spec).values())
    return ACTIVATION_BYTES * (max_tokens * row + max_outputs * (row + spec.vocab_size))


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
