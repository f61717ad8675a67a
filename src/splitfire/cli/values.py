"""Parses and checks the values of flags, and builds the options that take each kind of value."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import typer

from splitfire.chat.reasoning import PARSERS
from splitfire.cli.lora_modules import parse_lora_modules
from splitfire.config import (
    MAX_TUNING_TIME_S,
    Dtype,
    KvCacheDtype,
    ModelConfig,
)
from splitfire.models.rounding import METHODS
from splitfire.sizes import parse_count, parse_size

MAX_PORT = 65535
NAME_SEPARATOR = "\0"  # between the names of --served-model-name. A variable cannot hold it, and so is always one name

T = TypeVar("T")


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _size(value: str | int) -> int:
    return _parsed(parse_size, str(value))


def size_option(help_text: str, default_text: str) -> Any:
    return typer.Option(parser=_size, metavar="SIZE", help=help_text, show_default=default_text)


def parse_dtype(text: str) -> Dtype:
    try:
        return Dtype(text.lower())
    except ValueError:
        raise typer.BadParameter(f"it can only be auto or bfloat16, not {text!r}") from None


def parse_kv_cache_dtype(text: str) -> KvCacheDtype:
    try:
        return KvCacheDtype.FP8 if text.lower() == "fp8_e4m3" else KvCacheDtype(text.lower())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not supported: use auto, int8 or fp8 (also spelt fp8_e4m3)") from None


def list_option(parse: Callable[[str], Sequence[str]], metavar: str, help_text: str) -> Any:
    def parser(text: str) -> Sequence[str]:
        return _parsed(parse, text)

    return typer.Option(parser=parser, metavar=metavar, help=help_text)


def count_option(help_text: str, default_text: str | bool = True) -> Any:
    return typer.Option(min=1, metavar="N", help=help_text, show_default=default_text)


def parse_tokens(text: str) -> int:
    return _parsed(parse_count, text)


def context_option(help_text: str, default_text: str) -> Any:
    def parser(text: str) -> int | None:
        return None if text.lower() in ("auto", "-1") else parse_tokens(text)  # vLLM's words for the longest that fits

    return typer.Option(parser=parser, metavar="N", help=help_text, show_default=default_text)


def check_json(text: str | None) -> str | None:
    with suppress(ValueError, RecursionError):
        if text is None or isinstance(json.loads(text), dict):
            return text
    raise typer.BadParameter("""it takes a JSON object, such as '{"name": 1}'""")


def check_overrides(text: str | None) -> str | None:
    if check_json(text) and text:
        from splitfire.tokenizer.generation_config import OVERRIDABLE

        for name, value in json.loads(text).items():
            if name not in OVERRIDABLE or type(value) not in (int, float):
                raise typer.BadParameter(f"{name!r} cannot be set so: give numbers for {', '.join(OVERRIDABLE)}")
    return text


def parse_image_limit(text: str) -> int:
    """Reads vLLM's limits, as JSON or as `image=4,video=0`. Only that of images matters, since no other is taken."""
    limits: Any = None
    with suppress(ValueError, RecursionError):
        pairs = re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text) and (pair.split("=") for pair in text.split(","))
        limits = dict(pairs) if pairs else json.loads(text)
    if isinstance(limits, dict) and limits.keys() <= {"image", "video", "audio", "vision_chunk"}:
        limit = limits.get("image", limits.get("vision_chunk", {}))  # the second is vLLM's name for Kimi's
        count = str(limit.get("count", ModelConfig.max_images) if isinstance(limit, dict) else limit)
        if re.fullmatch("[0-9]{1,9}", count):
            return int(count)
    raise typer.BadParameter("""it takes a count of images, as in '{"image": 4}'""")


def check_generation_source(source: str) -> str:
    if source not in ("auto", "vllm") and not os.path.isfile(f"{source}/generation_config.json"):  # noqa: PTH113
        raise typer.BadParameter(f"{source!r} is not auto, vllm or a folder with a generation_config.json")
    return source


def check_reasoning_parser(name: str | None) -> str | None:
    if name and name not in PARSERS:
        raise typer.BadParameter(f"{name!r} is not supported: use one of {', '.join(sorted(PARSERS))}")
    return name or None


def port_option(help_text: str) -> Any:
    return typer.Option(min=0, max=MAX_PORT, metavar="N", help=f"{help_text} 0 takes a free one.")


def _check_seconds(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a finite number of seconds, from 0 up")
    return value


def check_tuning_time(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= MAX_TUNING_TIME_S:
        raise typer.BadParameter(f"{value:g} is not a number of seconds from 0 to {MAX_TUNING_TIME_S:g}")
    return value


def check_lifetime(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a finite number of seconds above 0")
    return value


def check_share(value: float) -> float:
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{value:g} is not above 0 and at most 1")
    return value


def seconds_option(help_text: str) -> Any:
    return typer.Option(callback=_check_seconds, metavar="SECONDS", help=help_text)


def check_quantisation(value: str | None) -> str | None:
    method, own = (value or "none").strip().lower(), ("fp8", "compressed-tensors", "mxfp4", "gguf")
    if method not in ("none", *METHODS, *own):
        raise typer.BadParameter(
            f"{value!r} is not supported: choose {' or '.join(METHODS)}, or a checkpoint's own {', '.join(own)}"
        )
    return None if method == "none" else method


def check_lora_modules(text: str | None) -> str | None:
    try:
        parse_lora_modules((text or "").split(NAME_SEPARATOR))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def file_option(help_text: str, default_text: str | bool = True) -> Any:
    return typer.Option(metavar="FILE", help=help_text, show_default=default_text)
