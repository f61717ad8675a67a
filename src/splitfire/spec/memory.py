"""Every activation buffer that the decoder needs. The runner allocates exactly this list."""

from splitfire.spec.model import ExpertMlp, LatentAttention, LayerSpec, ModelSpec

ACTIVATION_BYTES = 4


def workspace_widths(spec: ModelSpec) -> dict[str, int]:
    """The values in one row of each buffer. Layers take turns, so the widest use counts."""
    widths = dict.fromkeys(("residual", "normed", "delta"), spec.hidden)
    for layer in set(spec.layers):
        for name, width in _layer_widths(layer).items():
            widths[name] = max(widths.get(name, 0), width)
    return widths


def workspace_bytes(spec: ModelSpec, max_tokens: int, max_outputs: int) -> int:
    """One workspace for a step's tokens, and one with logits for the rows that need them."""
    row = sum(workspace_widths(spec).values())
    return ACTIVATION_BYTES * (max_tokens * row + max_outputs * (row + spec.vocab_size))


def _layer_widths(layer: LayerSpec) -> dict[str, int]:
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, LatentAttention):
        latent = attention.kv_rank + attention.rope_width
        queries = attention.heads * (attention.plain_width + attention.rope_width)
        widths = {
            "qkv": (attention.query_rank or queries) + latent,
            "queries": queries if attention.query_rank else 0,
            "latent_queries": attention.heads * latent,
            "attended": attention.heads * attention.kv_rank,
            "values": attention.heads * attention.value_width,
        }
    else:
        widths = {
            "qkv": (attention.heads + 2 * attention.kv_heads) * attention.head_width,
            "attended": attention.heads * attention.head_width,
        }
    if isinstance(mlp, ExpertMlp):
        return widths | {"gated": mlp.shared.width, "scores": mlp.routing.experts, "choices": 2 * mlp.routing.top_k}
    return widths | {"gated": mlp.width}
