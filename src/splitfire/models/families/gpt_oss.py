"""OpenAI's gpt-oss."""

from dataclasses import replace

from splitfire.kernels.shapes import MXFP4, Activation, Routing
from splitfire.kv.spec import Window
from splitfire.models.families.common import Family, checked_routing, grouped_attention, layer_kinds, model_spec
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.rounding import STORED_METHOD
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import FUSED_EXPERTS, TensorNames

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def gpt_oss(config: Settings) -> ModelSpec:
    config = config.with_defaults(head_dim=64, num_key_value_heads=8, attention_bias=True, sliding_window=128)
    if not config.has("rope_parameters") and not config.section("rope_scaling").values:
        config = replace(config, values=config.values | {"rope_parameters": _DEFAULT_ROPE})
    attention, experts = replace(grouped_attention(config), sinks=True), _experts(config)
    alternating = [index % 2 == 0 for index in range(config.count("num_hidden_layers"))]
    layers = [
        LayerSpec(replace(attention, window=Window(config.count("sliding_window"), False) if slides else None), experts)
        for slides in layer_kinds(config, "sliding_attention") or alternating
    ]
    return replace(
        model_spec(config, read_rope(config, attention.head_dim, 150_000, interleaved=False), 1e-5, layers),
        names=TensorNames(router="router", stacks=FUSED_EXPERTS, stacks_transposed=True, stacks_interleaved=True),
    )


def _experts(config: Settings) -> ExpertMlp:
    count, top_k = config.count("num_local_experts"), config.count("num_experts_per_tok")
    # OpenAI's own code reads these names, and its configs repeat the values under them.
    config.require("num_experts", count)
    config.require("experts_per_token", top_k)
    quantisation = config.section("quantization_config")
    quantisation.require("quant_method", "mxfp4", "gguf", STORED_METHOD)
    if quantisation.values.get("quant_method") == "mxfp4":
        for name in ("hidden_size", "intermediate_size"):
            if config.count(name) % MXFP4.group_inputs:
                raise config.error(f"MXFP4 needs {name} to be a multiple of {MXFP4.group_inputs}")
    return ExpertMlp(
        checked_routing(config, Routing(count, top_k, normalise=True, softmax=True)),
        config.count("intermediate_size"),
        shared=None,
        weighs_input=False,
        activation=Activation("clamped_swiglu", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)),
        bias=True,
    )


FAMILIES = [Family("gpt_oss", gpt_oss, settings=("swiglu_limit", "layer_types", "sliding_window"), has_mxfp4=True)]
