"""The text models of Gemma 3 and Gemma 4: sandwich norms, and sliding layers that have a RoPE of their own."""

from collections.abc import Mapping
from dataclasses import replace

from splitfire.kernels.shapes import GELU_TANH, Routing
from splitfire.kv.spec import Window
from splitfire.models.families.common import Family, checked_routing, grouped_attention, layer_kinds, model_spec
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.attention import GroupedAttention
from splitfire.models.layers.base import FeedForward
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.layers.sandwich import DenseBesideExperts, PerLayerInput, SandwichLayer
from splitfire.models.rope import ProportionalScaling, Rope
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import FUSED_EXPERTS, TensorNames

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Published configs leave out what is at the default of `transformers`.
_DEFAULTS = {
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA4_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma3(config: Settings) -> ModelSpec:
    config = _with_defaults(config, vocab_size=262_208, sliding_window=4096)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = replace(grouped_attention(config), qk_norm=True, scale=scale)
    mlp, layers = DenseMlp(config.count("intermediate_size"), activation=GELU_TANH), list[LayerSpec]()
    local = {"rope_theta": config.values.get("rope_local_base_freq"), "rope_scaling": None}
    for window in _windows(config, config.count("sliding_window_pattern", 6)):
        rope = _rope(_changed(config, local) if window else config, window, attention.head_dim)
        layers.append(SandwichLayer(replace(attention, window=window), mlp, rope))
    return replace(_gemma(config, layers), norm_offset=1.0)


def gemma4(config: Settings) -> ModelSpec:
    config = _with_defaults(config, vocab_size=262_144, sliding_window=512, rope_parameters=_GEMMA4_ROPES)
    config.require("use_bidirectional_attention", "vision", False)  # which is between an image's tokens
    for name in ("rope_scaling", "rope_theta"):  # `transformers` has no rule for which layers they would be meant for
        config.require(name)
    if not (ropes := config.section("rope_parameters")).has(_FULL):  # its default would be Gemma 3's
        raise ropes.error(f"{_FULL} is missing")
    *windows, last = _windows(config, 6)
    if last and config.has("layer_types"):  # `transformers` would change it, and vLLM would not
        raise config.error(f"layer_types must end with {_FULL}")
    owners = len(windows) + 1 - config.count("num_kv_shared_layers", 0, least=0)
    own_input, layers = _per_layer_input(config), list[LayerSpec]()
    last_owner: dict[Window | None, tuple[int, GroupedAttention]] = {}
    for index, window in enumerate([*windows, None]):
        attention = _gemma4_attention(config, index, window)
        if index < owners:
            last_owner[window] = index, attention
        elif window in last_owner and last_owner[window][1] == attention:
            attention = replace(attention, kv_source=last_owner[window][0])
        else:
            raise config.error(f"num_kv_shared_layers: no earlier layer has KV of the kind that layer {index} reads")
        mlp, rope = _gemma4_mlp(config, shares_kv=index >= owners), _rope(config, window, attention.head_dim)
        layers.append(SandwichLayer(attention, mlp, rope, own_input, scaled=True))
    # To be quantised, the experts are taken apart into linear modules.
    stacks = None if config.has("quantization_config") else FUSED_EXPERTS
    return replace(_gemma(config, layers), names=TensorNames(router="router.proj", stacks=stacks))


def gemma4_unified(config: Settings) -> ModelSpec:
    """Reads the text model of Gemma 4 12B, which can have neither experts nor per-layer embeddings."""
    config.require("enable_moe_block", False)
    config.require("hidden_size_per_layer_input", 0)
    defaults = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}
    return gemma4(_with_defaults(config, **defaults))


def _gemma(config: Settings, layers: list[LayerSpec]) -> ModelSpec:
    for name in ("hidden_activation", "hidden_act"):
        config.require(name, "gelu_pytorch_tanh")
    # Each layer has its own RoPE. The model's decides only the context limit, which a scaling may extend.
    rope = max((layer.rope for layer in layers if layer.rope), key=lambda rope: rope.scaling is not None)
    return replace(
        model_spec(config, rope, 1e-6, layers),
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else 0.0,
    )


def _windows(config: Settings, interval: int) -> list[Window | None]:
    """Returns each layer's window. Without `layer_types`, every `interval`th layer has full attention."""
    depth, window = config.count("num_hidden_layers"), Window(config.count("sliding_window"), chunked=False)
    sliding = layer_kinds(config, _SLIDING) or [(index + 1) % interval > 0 for index in range(depth)]
    return [window if each else None for each in sliding]


def _rope(config: Settings, window: Window | None, head_dim: int) -> Rope:
    """Reads the RoPE of a layer with this window. `rope_parameters` has a section for each kind of layer."""
    (sections := config.section("rope_parameters")).refuse_unknown(_FULL, _SLIDING)
    section, theta = sections.section(_SLIDING if window else _FULL), 1e4 if window else 1e6
    if section.values.get("rope_type") != "proportional":
        return read_rope(_changed(config, {"rope_parameters": section.values}), head_dim, theta, interleaved=False)
    section.refuse_unknown("rope_type", "rope_theta", "partial_rotary_factor", "factor")
    for name in ("rope_scaling", "rope_theta", "partial_rotary_factor"):
        config.require(name)
    if (share := section.number("partial_rotary_factor", 1)) > 1 or head_dim % 2:
        raise section.error(f"partial_rotary_factor = {share:g} does not fit heads of {head_dim}")
    scaling = ProportionalScaling(int(share * head_dim // 2), section.number("factor", 1))
    return Rope(head_dim, section.number("rope_theta", theta), interleaved=False, scaling=scaling)


def _gemma4_attention(config: Settings, index: int, window: Window | None) -> GroupedAttention:
    keys_as_values, own = config.flag("attention_k_eq_v", False) and not window, dict[str, object]()
    if config.has("per_layer_config"):  # which `transformers` saves in place of the two global settings
        sections = config.section("per_layer_config")
        for key in sections.values:
            if not key.isdecimal() or int(key) >= config.count("num_hidden_layers"):
                raise sections.error(f"{key!r} is not the number of a layer")
            if int(key) == index:
                sections.section(key).refuse_unknown("head_dim", "num_key_value_heads")
                own = sections.section(key).values
    elif not window:
        own["head_dim"] = config.count("global_head_dim", 512)
        if keys_as_values and config.has("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    attention = grouped_attention(_changed(config, own))
    return replace(attention, window=window, qk_norm=True, scale=1.0, value_norm=True, keys_as_values=keys_as_values)


def _gemma4_mlp(config: Settings, shares_kv: bool) -> FeedForward:
    doubled = shares_kv and config.flag("use_double_wide_mlp", False)
    dense = DenseMlp(config.count("intermediate_size") * (1 + doubled), activation=GELU_TANH)
    if not config.flag("enable_moe_block", False):
        return dense
    routing = Routing(config.count("num_experts"), config.count("top_k_experts"), normalise=True, softmax=True)
    experts = ExpertMlp(checked_routing(config, routing), config.count("moe_intermediate_size"), None, False)
    return DenseBesideExperts(dense, replace(experts, activation=GELU_TANH, expert_scales="router.per_expert_scale"))


def _per_layer_input(config: Settings) -> PerLayerInput | None:
    if not (width := config.count("hidden_size_per_layer_input", 256, least=0)):
        return None
    if width > config.count("hidden_size"):
        raise config.error(f"hidden_size_per_layer_input = {width} is not supported: it is above hidden_size")
    if (vocab_size := config.count("vocab_size_per_layer_input", 262_144)) != config.count("vocab_size"):
        raise config.error(f"vocab_size_per_layer_input = {vocab_size} is not supported: it differs from vocab_size")
    return PerLayerInput(width, config.count("num_hidden_layers"), vocab_size)


def _with_defaults(config: Settings, **defaults: object) -> Settings:
    """Fills in what is left out or null. A wrapper's text model has a null for an unset tie_word_embeddings."""
    return _changed(config, {name: value for name, value in (_DEFAULTS | defaults).items() if not config.has(name)})


def _changed(config: Settings, changes: Mapping[str, object]) -> Settings:
    return replace(config, values={**config.values, **changes})


_SETTINGS = ("hidden_act", "hidden_activation", "final_logit_softcapping", "layer_types", "sliding_window")
_GEMMA4_SETTINGS = (*_SETTINGS, "per_layer_config", "use_bidirectional_attention", "num_kv_shared_layers")
FAMILIES = [
    Family(
        "gemma3_text",
        gemma3,
        wrappers=("gemma3",),
        settings=(*_SETTINGS, "query_pre_attn_scalar", "rope_local_base_freq"),
    ),
    Family("gemma4_text", gemma4, wrappers=("gemma4",), settings=_GEMMA4_SETTINGS),
    Family("gemma4_unified_text", gemma4_unified, wrappers=("gemma4_unified",), settings=_GEMMA4_SETTINGS),
]
