"""Granite, dense and MoE: Llama with four multipliers."""

from dataclasses import replace

from splitfire.kernels.shapes import Routing
from splitfire.models.families.common import Family, checked_routing, grouped_attention, model_spec
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.base import FeedForward
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import TensorNames

_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


def granite(config: Settings) -> ModelSpec:
    return _model(config, DenseMlp(config.count("intermediate_size"), config.flag("mlp_bias", False)))


def granite_moe(config: Settings) -> ModelSpec:
    count, top_k = config.count("num_local_experts"), config.count("num_experts_per_tok")
    routing = checked_routing(config, Routing(count, top_k, normalise=True, softmax=True))
    return replace(
        _model(config, ExpertMlp(routing, config.count("intermediate_size"), None, weighs_input=False)),
        names=TensorNames(
            mlp="block_sparse_moe.", router="router.layer", stacks=("input_linear.weight", "output_linear.weight")
        ),
    )


def _model(config: Settings, mlp: FeedForward) -> ModelSpec:
    attention = replace(grouped_attention(config), scale=config.number("attention_multiplier", 1))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False)
    return replace(
        model_spec(config, rope, 1e-6, [LayerSpec(attention, mlp)] * config.count("num_hidden_layers")),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


FAMILIES = [Family("granite", granite, settings=_MULTIPLIERS), Family("granitemoe", granite_moe, settings=_MULTIPLIERS)]
