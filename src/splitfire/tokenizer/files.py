"""The files beside a checkpoint's weights, most of which may be absent."""

from pathlib import Path
from typing import Any

from splitfire.files import read_json

TOKENIZER_CONFIG = "tokenizer_config.json"


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
