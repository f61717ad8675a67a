"""Reads each family's config.json into a ModelSpec."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from splitfire.loading.source import read_json
from splitfire.models.families import deepseek, llama, llama4, qwen
from splitfire.models.families.foreign import refuse_foreign_settings
from splitfire.models.quantisation import read_rules
from splitfire.models.settings import Settings
from splitfire.models.spec import ModelSpec
from splitfire.models.tensor_names import WRAPPED, Layout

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
_ON_EITHER_LEVEL = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")
_DTYPES = {"float16": "F16", "float32": "F32"}


def read_spec(path: Path) -> ModelSpec:
    """From a model's folder, or from its config.json."""
    path = path / "config.json" if path.is_dir() else path
    repeated: list[str] = []

    def first_wins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        first, last = {name: value for name, value in reversed(pairs) if value is not None}, dict(pairs)
        repeated.extend(name for name in first if first[name] != last[name])
        return last | first

    config, other = (Settings(read_json(path, join), str(path)) for join in (None, first_wins))
    spec = _read_model(config)
    # In JSON the last of two equal keys wins, which would drop a `rope_scaling` that was added above a null one.
    if repeated and _read_model(other) != spec:
        raise config.error(f"{repeated[0]} is given twice, with different values: remove one")
    return spec


def _read_model(outer: Settings) -> ModelSpec:
    kind, known = outer.values.get("model_type"), [*_READERS, *_ALIASES, *_WRAPPERS]
    if kind not in known:
        raise outer.error(f"the architecture {kind!r} is not supported, only {', '.join(sorted(known))}")
    wrapped = kind in _WRAPPERS
    for name in outer.items("architectures"):
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration") if wrapped else "ForCausalLM"):
            raise outer.error(f"the architecture {name!r} is not supported: it does not generate text")
    if not wrapped:
        return _read_text_model(outer, _ALIASES.get(kind, kind), "")
    text = _text_config(outer, family := _WRAPPERS[kind])
    spec = _read_text_model(text, family, WRAPPED)
    read_rules(outer)  # for its refusals, where both levels have a quantization_config
    # A wrapper may have sizes of its own, and the text model's are checked against its tensors.
    own = {"model_type", "hidden_size", "vocab_size", *_ON_EITHER_LEVEL}
    for name in filter(outer.has, sorted(outer.values.keys() - own)):
        moved = replace(outer, values=text.values | {name: outer.values[name]})
        if _read_text_model(moved, family, WRAPPED) != spec:
            raise outer.error(f"{name} is a setting of the text model: move it into text_config")
    return spec


def _read_text_model(config: Settings, family: str, prefix: str) -> ModelSpec:
    spec = _READERS[family](config)
    spec = replace(spec, family=family, layout=_stored(spec.layout, config, prefix))
    refuse_foreign_settings(config, spec)
    return spec


def _text_config(outer: Settings, family: str) -> Settings:
    """With the settings that may be given on either level."""
    text = outer.section("text_config")
    text.require("model_type", family, *(alias for alias in _ALIASES if _ALIASES[alias] == family))
    inherited = {name: outer.values.get(name) for name in _ON_EITHER_LEVEL if not text.has(name)}
    return replace(text, values=text.values | inherited)


def _stored(layout: Layout, config: Settings, prefix: str) -> Layout:
    dtype = _DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), "BF16")
    rules = read_rules(config)
    scale_dtype = "F32" if rules and rules.fp32_scales else dtype
    body, head = prefix + layout.body, prefix + layout.head
    return replace(layout, body=body, head=head, dtype=dtype, scale_dtype=scale_dtype, rules=rules)
