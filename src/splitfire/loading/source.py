"""Resolves a model's name, which is a path or a hub id, to a folder on this machine."""

import re
from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.files import CONFIG, reading, weight_names
from splitfire.loading.memos import Need, recall_hub_folder
from splitfire.loading.packed.manifest import is_packed, verified_manifest

_RESOLVED: dict[tuple[str, str | None], tuple[Need, Path]] = {}


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Returns the model's folder, downloaded if need be. Without `weights`, only the small files need be there."""
    folder = _as_path(model)
    with reading(folder):
        if not folder.is_dir():
            if folder.exists():
                raise CheckpointError(f"{model} is a file: give the folder that holds {CONFIG} and the weights")
            if not _is_hub_id(model):
                raise CheckpointError(f"the folder {model} does not exist")
            folder = _from_hub(model, revision, Need.WEIGHTS if weights else Need.SMALL_FILES)
        _check_files(folder, weights)
    return folder


def resolve_config(model: str, revision: str | None = None) -> Path:
    """Returns the path of the model's config.json, which `model` may itself name. Nothing else is downloaded."""
    path = _as_path(model)
    with reading(path):
        if path.exists():
            return path / CONFIG if path.is_dir() else path
    if not _is_hub_id(model) or model.endswith(".json"):
        raise CheckpointError(f"{model} does not exist")
    return _from_hub(model, revision, Need.CONFIG) / CONFIG


def _is_hub_id(model: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII) is not None


def _from_hub(model: str, revision: str | None, need: Need) -> Path:
    """Returns a hub model's folder. A process keeps to one commit, so a tokeniser read late matches its weights."""
    met, folder = _RESOLVED.get((model, revision), (need, None))
    if folder and met >= need:
        return folder
    if not (folder := recall_hub_folder(model, revision, need)):
        from splitfire.loading import hub  # slow to import

        folder = hub.fetch(model, revision, need)
    _RESOLVED[model, revision] = need, folder
    return folder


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
