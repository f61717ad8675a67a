"""From what a user calls a model to a folder on this machine."""

from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.spec import hub
from splitfire.spec.files import CONFIG, read_json, reading, weight_names
from splitfire.spec.manifest import is_packed, verified_manifest

__all__ = ["read_json", "resolve_config", "resolve_model"]


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """`model` is a folder or a hub id. Without `weights`, only the config, tokeniser and templates need be there."""
    folder = _as_path(model)
    with reading(folder):
        if not folder.is_dir():
            if folder.exists():
                raise CheckpointError(f"{model} is a file: give the folder that holds {CONFIG} and the weights")
            if not hub.is_hub_id(model):
                raise CheckpointError(f"the folder {model} does not exist")
            folder = hub.fetch(model, revision, weights=weights)
        _check_files(folder, weights)
    return folder


def resolve_config(model: str, revision: str | None = None) -> Path:
    """`model` may also be the file itself. Nothing else is downloaded."""
    path = _as_path(model)
    with reading(path):
        if path.exists():
            return path / CONFIG if path.is_dir() else path
    if not hub.is_hub_id(model) or model.endswith(".json"):
        raise CheckpointError(f"{model} does not exist")
    return hub.fetch_config(model, revision)


def _as_path(model: str) -> Path:
    if not model:
        raise CheckpointError("the model's name is empty: give a folder or a hub id")
    return Path(model).expanduser() if model.startswith("~/") else Path(model)


def _check_files(folder: Path, weights: bool) -> None:
    if is_packed(folder):
        manifest = verified_manifest(folder)
        names = [member.name for member in manifest.weights] if weights else []
    else:
        names = weight_names(folder) if weights else []
    for name in names:
        with reading(folder / name):
            (folder / name).stat()
