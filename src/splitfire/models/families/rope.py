"""Reads RoPE's settings, as `transformers` 4 (`rope_scaling`) or 5 (`rope_parameters`) writes them."""

import math

from splitfire.models.rope import LinearScaling, Llama3Scaling, PairScaling, Rope, Scaling, YarnScaling
from splitfire.models.settings import Settings

_TYPE_KEYS = ("rope_type", "type")
_SCALING_KEYS = (
    "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow",
    "truncate", "attention_factor", "attn_factor", "apply_yarn_scaling", "mscale", "mscale_all_dim",
    "extrapolation_factor", "pair_factors",
)  # fmt: skip
_OTHER_KEYS = ("rope_theta", "partial_rotary_factor", "rope_dim", "llama_4_scaling_beta")
# M-RoPE is plain RoPE on text, and `finetuned` matters only to dynamic YaRN.
_HARMLESS_KEYS = ("mrope_section", "mrope_interleaved", "finetuned", "max_position_embeddings")


def rope_section(config: Settings) -> Settings:
    """Returns `rope_parameters` with `rope_scaling` laid over it, and the scaling's type under `rope_type`.

    Users add `rope_scaling` to configs that keep their theta in `rope_parameters`, so it overrides only the keys that
    it names. If it is of another type, it replaces that type's keys too.
    """
    base, added = config.section("rope_parameters"), config.section("rope_scaling")
    base_type, added_type = _stated_type(base), _stated_type(added)
    for section in (base, added):
        if section.has("factor") and not (_stated_type(section) or {base_type, added_type} - {None, "default"}):
            raise section.error("factor is set, but rope_type is missing")
    replaced = _SCALING_KEYS if added_type and base_type not in (None, "default", added_type) else ()
    values = {name: value for name, value in base.values.items() if name not in replaced}
    values |= {name: value for name, value in added.values.items() if value is not None or name not in values}
    return Settings(values | {"rope_type": added_type or base_type}, (added if added.values else base).source)


def read_rope(
    config: Settings,
    head_dim: int,
    default_theta: float,
    interleaved: bool,
    default_partial: float | None = None,
    scales_queries: bool = False,
) -> Rope:
    """Reads RoPE for heads of this size. Only a family with a `default_partial` has a partial_rotary_factor.

    `scales_queries` says that the caller applies llama_4_scaling_beta.
    """
    section = rope_section(config)
    width = int(head_dim * _rotary_share(config, section, default_partial))
    config.require("rotary_dim", width)
    section.require("rope_dim", width)
    if not scales_queries:
        section.require("llama_4_scaling_beta", 0)
    if width % 2 or not width:
        raise config.error(f"RoPE needs an even number of each head's columns, not {width}")
    theta = section.number("rope_theta", config.number("rope_theta", default_theta))
    if config.number("rope_theta", theta) != theta:
        raise section.error(f"rope_theta is {theta:g}, but the top level's differs: remove one of them")
    scaling = _read_scaling(config, section, width)
    for name in ("rope_parameters", "rope_scaling"):
        config.section(name).refuse_unknown(*_TYPE_KEYS, *_SCALING_KEYS, *_OTHER_KEYS, *_HARMLESS_KEYS)
    return Rope(width, theta, interleaved, scaling)


def original_positions(config: Settings) -> int:
    """Returns the context that the model had before its RoPE was scaled. As in `transformers`, the top level's wins."""
    name = "original_max_position_embeddings"
    return (config if config.has(name) else rope_section(config)).count(name, config.count("max_position_embeddings"))


def yarn_gain(section: Settings, exponent: float) -> float:
    return 1 + 0.1 * exponent * math.log(max(section.number("factor"), 1))


def _rotary_share(config: Settings, section: Settings, default: float | None) -> float:
    name = "partial_rotary_factor"
    if default is None:
        for place in (config, section):
            place.require(name, 1)
        return 1
    share = section.number(name, config.number(name, default))
    if config.number(name, share) != share:
        raise section.error(f"{name} is {share:g}, but the top level's differs: remove one of them")
    if share > 1:
        raise config.error(f"{name} must be at most 1, not {share:g}")
    return share


def _stated_type(section: Settings) -> str | None:
    new, old = (section.values.get(name) for name in _TYPE_KEYS)
    if new and old and old not in (new, "mrope"):
        raise section.error(f"rope_type {new!r} contradicts type {old!r}: remove one of them")
    return str(new or old) if new or old else None


def _read_scaling(config: Settings, section: Settings, width: int) -> Scaling | None:
    original = original_positions(config)
    match section.values["rope_type"] or "default":
        case "default" | "mrope":
            return None
        case "linear":
            return LinearScaling(section.number("factor"))
        case "llama3":
            low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
            return Llama3Scaling(section.number("factor"), low, high, original)
        case "pair_factors":  # only in the config that is derived from a GGUF
            factors = section.items("pair_factors")
            if len(factors) != width // 2 or not all(type(each) is float and 0 < each < math.inf for each in factors):
                raise section.error(f"pair_factors (rope_freqs.weight) must be {width // 2} positive numbers")
            return PairScaling(tuple(factors))
        case "yarn":
            section.require("extrapolation_factor", 1)
            return YarnScaling(
                factor=section.number("factor"),
                beta_fast=section.number("beta_fast", 32),
                beta_slow=section.number("beta_slow", 1),
                original_positions=original,
                truncate=section.flag("truncate", True),
                amplitude=_yarn_amplitude(section),
            )
        case other:
            raise section.error(f"rope_type {other!r} is not supported, only default, linear, llama3 and yarn")


def _yarn_amplitude(section: Settings) -> float:
    """Returns what multiplies the cosines and sines: `attention_factor`, or else YaRN's gain times `attn_factor`."""
    mscale, all_dim = (section.values.get(name) for name in ("mscale", "mscale_all_dim"))
    if section.values.get("apply_yarn_scaling") in (False, 0):
        gain = 1.0
    elif mscale and all_dim:
        gain = yarn_gain(section, section.number("mscale")) / yarn_gain(section, section.number("mscale_all_dim"))
    elif (all_dim or mscale not in (None, 0, 1)) and not section.has("attention_factor"):
        # `transformers` ignores the one that is set, and DeepSeek's own code applies it.
        raise section.error("only one of mscale and mscale_all_dim is set, which is ambiguous: set both")
    else:
        gain = yarn_gain(section, 1)
    multiplier = section.number("attn_factor", 1)
    amplitude = section.number("attention_factor", gain * multiplier)
    if multiplier != 1 and not math.isclose(amplitude, gain * multiplier, rel_tol=1e-3):
        raise section.error(f"attention_factor is {amplitude}, but attn_factor makes it {gain * multiplier}")
    return amplitude
