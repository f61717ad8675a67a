"""Reads each family's config.json into a ModelSpec."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from splitfire.spec.families import deepseek, llama, llama4, qwen
from splitfire.spec.layout import WRAPPED, Layout
from splitfire.spec.model import ModelSpec
from splitfire.spec.quantisation import read_rules
from splitfire.spec.settings import Settings
from splitfire.spec.source import read_json

_READERS: dict[str, Callable[[Settings], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "granitemoe": llama.granite_moe,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "llama4_text": llama4.llama4,
    "deepseek_v3": deepseek.deepseek_v3,
}
_ALIASES = {"kimi_k2": "deepseek_v3"}
_WRAPPERS = {"llama4": "llama4_text", "kimi_k25": "deepseek_v3"}  # with a vision tower, around this text model
_DTYPES = {"float16": "F16", "float32": "F32"}


def read_spec(path: Path) -> ModelSpec:
    """From a model's folder, or from its config.json."""
    path = path / "config.json" if path.is_dir() else path
    outer = Settings(read_json(path), str(path))
    kind, known = outer.values.get("model_type"), [*_READERS, *_ALIASES, *_WRAPPERS]
    if kind not in known:
        raise outer.error(f"the architecture {kind!r} is not supported, only {', '.join(sorted(known))}")
    wrapped = kind in _WRAPPERS
    for name in outer.items("architectures"):
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration") if wrapped else "ForCausalLM"):
            raise outer.error(f"the architecture {name!r} is not supported: it does not generate text")
    config = _text_config(outer, _WRAPPERS[kind]) if wrapped else outer
    config.require("hidden_act", "silu", "swish")
    config.require("dual_chunk_attention_config")
    family = _WRAPPERS.get(kind) or _ALIASES.get(kind, kind)
    spec = _READERS[family](config)
    return replace(spec, family=family, layout=_stored(spec.layout, config, WRAPPED if wrapped else ""))


def _text_config(outer: Settings, family: str) -> Settings:
    """With the settings that may be given on either level."""
    text = outer.section("text_config")
    text.require("model_type", family, *(alias for alias in _ALIASES if _ALIASES[alias] == family))
    either = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")
    return replace(text, values=text.values | {name: outer.values.get(name) for name in either if not text.has(name)})


def _stored(layout: Layout, config: Settings, prefix: str) -> Layout:
    dtype = _DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), "BF16")
    rules = read_rules(config)
    scale_dtype = "F32" if rules and rules.fp32_scales else dtype
    body, head = prefix + layout.body, prefix + layout.head
    return replace(layout, body=body, head=head, dtype=dtype, scale_dtype=scale_dtype, rules=rules)
