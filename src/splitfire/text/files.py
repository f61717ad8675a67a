"""The files beside a checkpoint's weights, most of which may be absent."""

from pathlib import Path
from typing import Any

from splitfire.spec.files import damaged, read_json

TOKENIZER_CONFIG = "tokenizer_config.json"


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def added_tokens(folder: Path, config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Those that the tokeniser's config lists, in order of id. Each has a `content`."""
    listed = config.get("added_tokens_decoder") or {}
    if not isinstance(listed, dict) or not all(
        key.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str) and token["content"]
        for key, token in listed.items()
    ):
        raise damaged(folder / TOKENIZER_CONFIG, "added_tokens_decoder must map each id to a token with a content")
    return {int(key): listed[key] for key in sorted(listed, key=int)}
