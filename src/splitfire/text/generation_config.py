"""How a checkpoint's authors want it to be sampled, and which tokens end its replies."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitfire.errors import CheckpointError
from splitfire.text.files import read_optional_json

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Mapping[str, float]  # only the fields that the file sets
    end_token_ids: frozenset[int]


def read_generation_config(folder: Path, tokenizer_eos_id: int | None) -> GenerationConfig:
    """Checkpoints name their end tokens in any of three files, and not always the same ones. All of them count."""
    path, model_path = folder / "generation_config.json", folder / "config.json"
    settings, model = read_optional_json(path), read_optional_json(model_path)
    sampling = {name: settings[name] for name in _SAMPLING_FIELDS if settings.get(name) is not None}
    for name, value in sampling.items():
        if type(value) not in (int, float):
            raise CheckpointError(f"{path}: {name} must be a number, not {value!r}")
    end_ids = _end_ids(settings, path) | _end_ids(model, model_path) | _end_ids(model.get("text_config"), model_path)
    if tokenizer_eos_id is not None:
        end_ids.add(tokenizer_eos_id)
    return GenerationConfig(sampling, frozenset(end_ids))


def _end_ids(settings: Any, path: Path) -> set[int]:
    value = settings.get("eos_token_id") if isinstance(settings, dict) else None
    if value is None:
        return set()
    token_ids = value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in token_ids):
        raise CheckpointError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(token_ids)
