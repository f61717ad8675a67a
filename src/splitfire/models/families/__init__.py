"""Reads each family's config.json into a ModelSpec."""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from splitfire.config import RunnerKind
from splitfire.errors import ConfigError
from splitfire.files import read_json
from splitfire.loading.gguf.folder import small_files
from splitfire.models.families.common import Family
from splitfire.models.families.foreign import refuse_foreign_settings
from splitfire.models.quantisation import read_gguf_types, read_rules, refuse_separate_config
from splitfire.models.rounding import METHODS, Rounding, read_stored_rounding
from splitfire.models.sentence_files import has_pooling
from splitfire.models.settings import Settings
from splitfire.models.spec import ModelSpec
from splitfire.models.tensor_names import WRAPPED, TensorNames

_ON_EITHER_LEVEL = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def read_spec(path: Path, quantisation: str | None = None) -> ModelSpec:
    """Reads the spec from a model's folder, its GGUF file or its config.json. `quantisation` is the flag's value."""
    path = small_files(path)
    path = path / "config.json" if path.is_dir() else path
    repeated: list[str] = []

    def first_wins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        first, last = {name: value for name, value in reversed(pairs) if value is not None}, dict(pairs)
        repeated.extend(name for name in first if first[name] != last[name])
        return last | first

    config, other = (Settings(read_json(path, join), str(path)) for join in (None, first_wins))
    pooled = has_pooling(path.parent)
    spec = _read_model(config, pooled)
    if not spec.names.method:
        refuse_separate_config(path)
    # In JSON the last of two equal keys wins, which would drop a `rope_scaling` that was added above a null one.
    if repeated and _read_model(other, pooled) != spec:
        raise config.error(f"{repeated[0]} is given twice, with different values: remove one")
    if pooled:
        spec = replace(spec, pooled=True, tied_head=True, logit_scale=1.0)
    return _quantised(spec, quantisation) if quantisation and quantisation != spec.names.method else spec


def generates(path: Path, runner: RunnerKind = RunnerKind.AUTO) -> bool:
    """Returns False if this folder, GGUF file or config.json is an embedder's or a reranker's.

    It raises if `runner`, which is the flag's value, says otherwise.
    """
    path = small_files(path)
    path = path / "config.json" if path.is_dir() else path
    pools = has_pooling(path.parent)
    if not pools and not is_decoder(read_json(path).get("model_type")):
        from splitfire.models.encoders.families import read_text_encoder  # imports numpy

        if not (pools := read_text_encoder(path) is not None):
            return True  # and `read_spec` will say that it is unknown
    if runner is RunnerKind.GENERATE and pools:
        raise ConfigError("--runner is generate, but the model is an embedder or a reranker: leave the flag out")
    if runner is RunnerKind.POOLING and not pools:
        raise ConfigError("--runner is pooling, but the model generates text: it has no Pooling in a modules.json")
    return not pools


def is_decoder(model_type: object) -> bool:
    return any(model_type in (*each.model_types, *each.wrappers) for each in decoder_families())


def declared_dtype(config: Settings, default: str = "BF16") -> str:
    """Returns the type that a config gives its weights, as safetensors spells it."""
    return _DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), default)


def _quantised(spec: ModelSpec, method: str) -> ModelSpec:
    if own := " and ".join(spec.names.gguf.quantised) if spec.names.gguf else spec.names.method:
        raise ConfigError(
            f"--quantization {method} needs 16-bit weights, but this checkpoint is already in {own}: leave the flag out"
        )
    if method not in METHODS:
        raise ConfigError(
            f"--quantization {method} describes a checkpoint that is stored so, and this one is not quantised:"
            f" choose {' or '.join(METHODS)}"
        )
    return replace(spec, names=replace(spec.names, rounding=Rounding(method)))


@cache
def decoder_families() -> list[Family]:
    """Collects the `FAMILIES` of this package's modules."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [family for module in modules for family in getattr(module, "FAMILIES", ())]


def _find_family(outer: Settings) -> Family:
    """Returns the family of the model, or of a wrapper's text model. One that is not named is the wrapper's first."""
    kind = outer.values.get("model_type")
    found = [each for each in decoder_families() if kind in (*each.model_types, *each.wrappers)]
    if not found:
        known = sorted({name for each in decoder_families() for name in (*each.model_types, *each.wrappers)})
        raise outer.error(f"the architecture {kind!r} is not supported, only {', '.join(known)}")
    inner = outer.section("text_config").values.get("model_type") if len(found) > 1 else None
    return next((each for each in found if inner in each.model_types), found[0])


def _read_model(outer: Settings, pooled: bool) -> ModelSpec:
    family, kind = _find_family(outer), outer.values["model_type"]
    wrapped = kind in family.wrappers
    for name in outer.items("architectures"):
        if not str(name).endswith(("ForCausalLM", *["ForConditionalGeneration"] * wrapped, *["Model"] * pooled)):
            raise outer.error(f"the architecture {name!r} is not supported: it does not generate text")
    # Qwen2.5-VL is published with its text model's settings at the top level.
    if not wrapped or (kind in family.aliases and not outer.has("text_config")):
        return _read_text_model(outer, family, "")
    text = _text_config(outer, family)
    spec = _read_text_model(text, family, WRAPPED)
    if not read_stored_rounding(outer):
        read_rules(outer)  # for its refusals, where both levels have a quantization_config
    # A wrapper may have sizes of its own, and the text model's are checked against its tensors.
    own = {"model_type", "hidden_size", "vocab_size", *_ON_EITHER_LEVEL}
    for name in filter(outer.has, sorted(outer.values.keys() - own)):
        moved = replace(outer, values=text.values | {name: outer.values[name]})
        if _read_text_model(moved, family, WRAPPED) != spec:
            raise outer.error(f"{name} is a setting of the text model: move it into text_config")
    if outer.flag("tie_word_embeddings", False) and not spec.tied_head:  # `transformers` goes by the wrapper's
        return replace(spec, names=replace(spec.names, may_tie=True))
    return spec


def _read_text_model(config: Settings, family: Family, prefix: str) -> ModelSpec:
    spec = family.read(config)
    spec = replace(spec, family=family.model_type, names=_stored(spec.names, config, prefix))
    if spec.names.method == "mxfp4" and not family.has_mxfp4:
        raise config.error(f"quant_method 'mxfp4' is not supported for {family.model_type}")
    refuse_foreign_settings(config, spec, family.settings)
    return spec


def _text_config(outer: Settings, family: Family) -> Settings:
    """Returns text_config, with the settings that may be given on either level."""
    text = outer.section("text_config")
    text.require("model_type", *family.model_types, *family.wrapped_types)
    inherited = {name: outer.values.get(name) for name in _ON_EITHER_LEVEL if not text.has(name)}
    return replace(text, values=text.values | inherited)


def _stored(names: TensorNames, config: Settings, prefix: str) -> TensorNames:
    if types := read_gguf_types(config):
        return TensorNames(gguf=types)
    dtype = declared_dtype(config)
    rounding = read_stored_rounding(config)
    rules = None if rounding else read_rules(config)
    scale_dtype = "F32" if rules and rules.fp32_scales else dtype
    body, head = prefix + names.body, prefix + names.head
    return replace(names, body=body, head=head, dtype=dtype, scale_dtype=scale_dtype, rules=rules, rounding=rounding)
