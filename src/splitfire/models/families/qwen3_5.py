"""Qwen3.5 and its successors, dense and MoE, and Qwen3-Next: Gated DeltaNet with gated attention among it."""

from collections.abc import Sequence
from dataclasses import replace

from splitfire.kernels.deltanet import DeltaNetHead
from splitfire.kernels.shapes import Routing
from splitfire.models.families.common import Family, checked_routing, grouped_attention, layer_kinds, model_spec
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.base import FeedForward
from splitfire.models.layers.gated_deltanet import GatedDeltaNet
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import FUSED_EXPERTS, TensorNames


def qwen3_5(config: Settings) -> ModelSpec:
    mlp = DenseMlp(config.count("intermediate_size"))
    return _hybrid(config, [mlp] * config.count("num_hidden_layers"), rows_by_head=False)


def qwen3_5_moe(config: Settings) -> ModelSpec:
    # These are Qwen3-Next's settings, which `transformers` would ignore here.
    config.require("norm_topk_prob", True)
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    spec = _hybrid(config, [_experts(config, normalise=True)] * config.count("num_hidden_layers"), rows_by_head=False)
    # To be quantised, the experts are taken apart into linear modules.
    stacks = None if config.has("quantization_config") else FUSED_EXPERTS
    return replace(spec, names=replace(spec.names, stacks=stacks))


def qwen3_next(config: Settings) -> ModelSpec:
    step, dense_layers = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    mlps = [
        DenseMlp(config.count("intermediate_size"))
        if index in dense_layers or (index + 1) % step or not config.count("num_experts", least=0)
        else _experts(config, config.flag("norm_topk_prob", True))
        for index in range(config.count("num_hidden_layers"))
    ]
    return _hybrid(config, mlps, rows_by_head=True)


def _experts(config: Settings, normalise: bool) -> ExpertMlp:
    count, top_k = config.count("num_experts"), config.count("num_experts_per_tok")
    routing = checked_routing(config, Routing(count, top_k, normalise=normalise, softmax=True))
    shared = DenseMlp(config.count("shared_expert_intermediate_size"))
    return ExpertMlp(routing, config.count("moe_intermediate_size"), shared, weighs_input=False, shared_gate=True)


def _deltanet(config: Settings, rows_by_head: bool) -> GatedDeltaNet:
    config.require("output_gate_type", "silu", "swish")
    config.require("mamba_ssm_dtype", "float32")
    key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.error(
            f"linear_num_value_heads ({value_heads}) is not a multiple of linear_num_key_heads ({key_heads})"
        )
    dims = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
    head = DeltaNetHead(*dims, value_heads // key_heads, config.count("linear_conv_kernel_dim", 4))
    return GatedDeltaNet(key_heads, head, rows_by_head)


def _hybrid(config: Settings, mlps: Sequence[FeedForward], rows_by_head: bool) -> ModelSpec:
    config.require("attn_output_gate", True)
    attention = replace(grouped_attention(config, 256), qk_norm=True, output_gate=True)
    deltanet, interval = _deltanet(config, rows_by_head), config.count("full_attention_interval", 4)
    linear = layer_kinds(config, "linear_attention") or [(index + 1) % interval > 0 for index in range(len(mlps))]
    if all(linear):
        raise config.error("layer_types, or else full_attention_interval, must give at least one full_attention layer")
    layers = [LayerSpec(deltanet if each else attention, mlp) for each, mlp in zip(linear, mlps, strict=True)]
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False, default_partial=0.25)
    return replace(
        model_spec(config, rope, 1e-6, layers), norm_offset=1.0, names=TensorNames(shared_expert="shared_expert.")
    )


FAMILIES = [
    Family("qwen3_5_text", qwen3_5, wrappers=("qwen3_5",), settings=("layer_types",)),
    Family("qwen3_5_moe_text", qwen3_5_moe, wrappers=("qwen3_5_moe",), settings=("layer_types",)),
    Family("qwen3_next", qwen3_next, settings=("layer_types",)),
]
