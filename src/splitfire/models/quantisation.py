"""Reads `quantization_config`: which projections are stored as int4, FP8 or MXFP4, and with what scales.

For a GGUF, `loading/gguf` writes that section, with the type of every tensor.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from splitfire.files import CONFIG, MXFP4_BLOCKS, MXFP4_SCALES, QUANT_CONFIG, read_json
from splitfire.loading.gguf.types import SERVED_FORMATS, SERVED_TYPES
from splitfire.models.settings import Settings

WHOLE = 1 << 31  # as a block's side: all of that axis
INT4_PER_WORD = 8
MXFP4_BLOCK_BYTES = 16

_FP8_KEYS = (
    "quant_method", "fmt", "scale_fmt", "expert_dtype", "weight_block_size", "weight_per_tensor",
    "modules_to_not_convert", "ignored_layers",
)  # fmt: skip
_COMPRESSED_TENSORS_KEYS = (
    "quant_method", "format", "quantization_status", "config_groups", "ignore", "sparsity_config", "transform_config",
)  # fmt: skip
_WEIGHTS_KEYS = (
    "type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic", "actorder",
    "observer", "observer_kwargs", "scale_dtype", "zp_dtype",
)  # fmt: skip
# These concern activations and KV, which keep their precision here, or how other programs made and load the weights.
# A list of modules can be left unread, since each tensor's dtype is checked.
_HARMLESS_KEYS = (
    "activation_scheme", "act_per_tensor", "kv_cache_scheme", "global_compression_ratio", "version", "producer",
    "dequantize", "run_compressed", "use_optimized_inference", "is_checkpoint_fp8_serialized",
    "packed_modules_mapping", "modules_to_convert", "modules_to_not_convert", "ignored_layers", "ignore",
)  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    """A weight is its stored value times the scale of its block. Blocks at the far edges may be cut short."""

    kind: Literal["int4", "fp8", "mxfp4"]
    block_rows: int
    block_inputs: int
    scale_suffix: str = "_scale"  # after the name of the unquantised tensor

    @property
    def value_suffix(self) -> str:
        return {"int4": "_packed", "fp8": "", "mxfp4": MXFP4_BLOCKS}[self.kind]

    @property
    def value_dtype(self) -> str:
        return {"int4": "I32", "fp8": "F8_E4M3", "mxfp4": "U8"}[self.kind]

    def value_shape(self, *shape: int) -> tuple[int, ...]:
        """Returns the shape of the values of a tensor whose last axes are rows and inputs."""
        if self.kind == "mxfp4":
            return *self.scale_shape(*shape), MXFP4_BLOCK_BYTES
        return *shape[:-1], -(-shape[-1] // INT4_PER_WORD) if self.kind == "int4" else shape[-1]

    def scale_shape(self, *shape: int) -> tuple[int, ...]:
        return *shape[:-2], -(-shape[-2] // self.block_rows), -(-shape[-1] // self.block_inputs)


# Two E2M1 codes to a byte, the first in the low nibble, and E8M0 scales.
MXFP4_SCHEME = Scheme("mxfp4", 1, 32, MXFP4_SCALES)


@dataclass(frozen=True)
class Rules:
    """Which modules are quantised, by regular expressions for their names. The first target that matches decides."""

    targets: tuple[tuple[str, Scheme], ...]
    ignored: str
    method: Literal["fp8", "compressed-tensors", "mxfp4"]

    @property
    def fp32_scales(self) -> bool:
        """Whether scales are fp32, rather than of the model's dtype."""
        return self.method == "fp8"

    def fitted(self, tensors: Iterable[str]) -> "Rules":
        """Returns the variant that has these tensors: `fp8` checkpoints have two names for a tensor's only scale."""
        if self.method != "fp8" or not any(name.endswith(".weight_scale_inv") for name in tensors):
            return self
        targets = tuple((pattern, replace(scheme, scale_suffix="_scale_inv")) for pattern, scheme in self.targets)
        return replace(self, targets=targets)


@dataclass(frozen=True)
class GgufTypes:
    """The type of each of a GGUF's tensors, by the original's names. The first expert stands for all."""

    pairs: frozenset[tuple[str, str]]  # which remembers its hash

    def of(self, tensor: str) -> str | None:
        return self._by_name.get(tensor)

    @property
    def quantised(self) -> list[str]:
        """The file's quantised types. A file of floats has none."""
        return sorted({kind.partition("/")[0] for _, kind in self.pairs if kind in SERVED_FORMATS})

    @cached_property
    def _by_name(self) -> dict[str, str]:
        return dict(self.pairs)


@lru_cache(1 << 12)
def scheme_of(rules: Rules, *names: str) -> Scheme | None:
    """Returns the scheme of a linear module that goes by any of these names."""
    if any(re.match(rules.ignored, name) for name in names):
        return None
    return next((scheme for pattern, scheme in rules.targets if any(re.match(pattern, name) for name in names)), None)


def read_gguf_types(config: Settings) -> GgufTypes | None:
    section = config.section("quantization_config")
    if section.values.get("quant_method") != "gguf":
        return None
    types = section.section("types").values
    if not types or not all(isinstance(each, str) and each in SERVED_TYPES for each in types.values()):
        raise section.error("quant_method 'gguf' describes a GGUF file: give that file as the model")
    return GgufTypes(frozenset(types.items()))


def refuse_separate_config(config_path: Path) -> None:
    """Refuses weights whose quantisation only hf_quant_config.json describes. They would be taken for 16-bit ones."""
    path = config_path.with_name(QUANT_CONFIG)
    if config_path.name != CONFIG or not path.exists():
        return
    file = Settings(read_json(path), str(path))
    section = file.section("quantization") if file.has("quantization") else file
    # A null stands for 16-bit weights, with scales only for the KV cache.
    if (algorithm := section.values.get("quant_algo", "unnamed")) is not None:
        raise file.error(
            f"ModelOpt's quantisation {algorithm!r} is not supported, only compressed-tensors, fp8 and GGUF"
        )


def read_rules(config: Settings) -> Rules | None:
    if not config.has("quantization_config"):
        for name in ("compression_config", "quantization"):  # of early compressed-tensors, and of MLX
            if config.values.get(name):
                raise config.error(f"{name} describes a quantisation that is not supported")
        return None
    section = config.section("quantization_config")
    match section.values.get("quant_method"):
        case "fp8":
            return _fp8(section)
        case "compressed-tensors":
            return _compressed_tensors(section)
        case "mxfp4":
            return _mxfp4(section)
        case other:
            raise section.error(
                f"quant_method {other!r} is not supported, only compressed-tensors, fp8, mxfp4 and GGUF"
            )


def _fp8(section: Settings) -> Rules:
    section.require("fmt", "e4m3", "float8_e4m3fn")
    section.require("scale_fmt", "float", "ue8m0")  # powers of two, which are stored as floats all the same
    section.require("expert_dtype", "fp8")
    in_blocks = section.has("weight_block_size")
    section.require("weight_per_tensor", not in_blocks)
    section.refuse_unknown(*_FP8_KEYS, *_HARMLESS_KEYS)
    scheme = (
        Scheme("fp8", *_block(section, "weight_block_size"), "_scale_inv") if in_blocks else Scheme("fp8", WHOLE, WHOLE)
    )
    skipped = [*_names(section, "modules_to_not_convert"), *_names(section, "ignored_layers"), "lm_head"]
    return Rules((("", scheme),), _skipped(section, skipped), "fp8")


def _mxfp4(section: Settings) -> Rules:
    """Only a module of stacked experts is ever stored so."""
    section.refuse_unknown("quant_method", *_HARMLESS_KEYS)
    ignored = _skipped(section, _names(section, "modules_to_not_convert"))
    return Rules(((r".*\.experts$", MXFP4_SCHEME),), ignored, "mxfp4")


def _skipped(section: Settings, names: Iterable[str]) -> str:
    """Each entry names a module, one of its parents, or the end of its name."""
    return _any_of(section, (rf"(?:{name.removesuffix('.')})(?:\.|$)|.*{re.escape(name)}$" for name in names))


def _compressed_tensors(section: Settings) -> Rules:
    section.require("quantization_status", "compressed", "frozen")
    section.require("transform_config", {})
    section.section("sparsity_config").require("format", "dense")
    section.refuse_unknown(*_COMPRESSED_TENSORS_KEYS, *_HARMLESS_KEYS)
    groups, targets = section.section("config_groups"), []
    for group in map(groups.section, groups.values):
        group.refuse_unknown("targets", "weights", "format", "input_activations", "output_activations")
        if group.has("weights"):
            scheme = _scheme(group.section("weights"), group if group.has("format") else section)
            targets += [(target, scheme) for target in _names(group, "targets")]
    targets.sort(key=lambda each: (each[0] == "Linear", each[0].startswith("re:")))  # the most specific first
    return Rules(
        tuple((_any_of(section, [_pattern(target)]), scheme) for target, scheme in targets),
        _any_of(section, map(_pattern, _names(section, "ignore"))),
        "compressed-tensors",
    )


def _scheme(weights: Settings, holder: Settings) -> Scheme:
    weights.require("symmetric", True)
    weights.require("dynamic", False)
    weights.require("actorder", False, "weight", "static")  # the others store the columns' groups out of order
    weights.refuse_unknown(*_WEIGHTS_KEYS)
    kind: Literal["int4", "fp8"]
    match weights.values.get("type", "int"), weights.count("num_bits", 8):
        case "int", 4:
            kind = "int4"
            holder.require("format", "pack-quantized")
        case "float", 8:
            kind = "fp8"
            holder.require("format", "float-quantized", "naive-quantized")
        case type_name, bits:
            raise weights.error(f"type {type_name!r} with num_bits = {bits} is not supported, only int4 and FP8")
    match weights.values.get("strategy"):
        case "tensor":
            return Scheme(kind, WHOLE, WHOLE)
        case "channel":
            return Scheme(kind, 1, WHOLE)
        case "group":
            return Scheme(kind, 1, weights.count("group_size"))
        case "block":
            return Scheme(kind, *_block(weights, "block_structure"))
        case other:
            raise weights.error(f"strategy {other!r} is not supported, only tensor, channel, group and block")


def _block(section: Settings, name: str) -> tuple[int, int]:
    match section.values.get(name):
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            return rows, inputs
        case other:
            raise section.error(f"{name} must be two positive whole numbers, not {other!r}")


def _names(section: Settings, name: str) -> list[str]:
    return [str(item) for item in section.items(name)]


def _pattern(target: str) -> str:
    if target == "Linear":
        return ""
    return target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"


def _any_of(section: Settings, patterns: Iterable[str]) -> str:
    joined = "|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"
    try:
        re.compile(joined)
    except re.error as error:
        raise section.error(f"a module's pattern is not a regular expression: {error.msg}") from None
    return joined
