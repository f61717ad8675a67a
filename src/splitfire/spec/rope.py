"""Reads RoPE's settings, as `transformers` 4 (`rope_scaling`) or 5 (`rope_parameters`) writes them."""

import math

from splitfire.spec.model import LinearScaling, Llama3Scaling, Rope, YarnScaling
from splitfire.spec.settings import Settings


def rope_section(config: Settings) -> Settings:
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def read_rope(config: Settings, width: int, default_theta: float, interleaved: bool) -> Rope:
    section = rope_section(config)
    for place in (config, section):
        place.require("partial_rotary_factor", 1)
    if width % 2:
        raise config.error(f"RoPE needs an even head width, not {width}")
    theta = section.number("rope_theta", config.number("rope_theta", default_theta))
    return Rope(width, theta, interleaved, _read_scaling(section, config.count("max_position_embeddings")))


def yarn_gain(section: Settings, exponent: float) -> float:
    return 1 + 0.1 * exponent * math.log(max(section.number("factor"), 1))


def _read_scaling(section: Settings, max_positions: int) -> LinearScaling | Llama3Scaling | YarnScaling | None:
    original = section.count("original_max_position_embeddings", max_positions)
    match section.values.get("rope_type") or section.values.get("type") or "default":
        case "default":
            return None
        case "linear":
            return LinearScaling(section.number("factor"))
        case "llama3":
            low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
            return Llama3Scaling(section.number("factor"), low, high, original)
        case "yarn":
            amplitude = yarn_gain(section, 1)
            if section.values.get("mscale") and section.values.get("mscale_all_dim"):
                amplitude = yarn_gain(section, section.number("mscale"))
                amplitude /= yarn_gain(section, section.number("mscale_all_dim"))
            return YarnScaling(
                factor=section.number("factor"),
                beta_fast=section.number("beta_fast", 32),
                beta_slow=section.number("beta_slow", 1),
                original_positions=original,
                truncate=section.flag("truncate", True),
                amplitude=section.number("attention_factor", amplitude),
            )
        case other:
            raise section.error(f"rope_type {other!r} is not supported, only default, linear, llama3 and yarn")
