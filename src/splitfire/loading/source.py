"""Resolves a model's name, which is a path or a hub id, to a folder or a GGUF file on this machine."""

import re
from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.files import CONFIG, reading
from splitfire.loading.gguf.folder import small_files
from splitfire.loading.gguf.names import SUFFIX, cached_file, is_gguf, part_paths
from splitfire.loading.layouts import check_is_model, weight_names
from splitfire.loading.memos import Need, may_move, recall_hub_folder
from splitfire.loading.packed.manifest import is_packed, verified_manifest

_RESOLVED: dict[tuple[str, str | None], tuple[Need, Path]] = {}


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Returns the model's folder or the first part of its GGUF, downloaded if need be.

    Without `weights` it is always a folder, in which only the small files need be.
    """
    path = _as_path(model)
    with reading(path):
        if not path.exists():
            if not _is_hub_id(model):
                raise CheckpointError(f"the {'file' if path.suffix == SUFFIX else 'folder'} {model} does not exist")
            path = _from_hub(model, revision, Need.WEIGHTS if weights else Need.SMALL_FILES)
        if is_gguf(path):
            folder = small_files(path)  # which checks every part
            return part_paths(path)[0] if weights else folder
        if not path.is_dir():
            raise CheckpointError(
                f"{model} is a file, but no GGUF: give the folder that holds {CONFIG} and the weights"
            )
        _check_files(path, weights)
    return path


def names_gguf(model: str) -> bool:
    """Returns whether a model's name stands for a GGUF. Nothing is downloaded."""
    path = _as_path(model)
    with reading(path):
        return is_gguf(path) if path.exists() else ":" in model and _is_hub_id(model)


def needs_download(model: str, revision: str | None) -> bool:
    """Returns whether a hub model's safetensors may have to be downloaded. A GGUF is checked by its own download."""
    path = _as_path(model)
    with reading(path):
        return (
            not path.exists() and _is_hub_id(model) and ":" not in model and not _recall(model, revision, Need.WEIGHTS)
        )


def resolve_config(model: str, revision: str | None = None) -> Path:
    """Returns the path of the model's config.json, which `model` may itself name. No weights are downloaded."""
    if names_gguf(model):
        return resolve_model(model, revision, weights=False) / CONFIG
    path = _as_path(model)
    with reading(path):
        if path.exists():
            if not path.is_dir():
                return path
            check_is_model(path)
            return path / CONFIG
    if not _is_hub_id(model) or model.endswith(".json"):
        raise CheckpointError(f"{model} does not exist")
    return _from_hub(model, revision, Need.CONFIG) / CONFIG


def _is_hub_id(model: str) -> bool:
    """Returns whether it has the form `repository`, or for a GGUF `repository:TAG`."""
    match = re.fullmatch(r"((?:\w[\w.-]*/)?\w[\w.-]*)(:\w[\w./-]*)?", model, re.ASCII)
    return match is not None and (bool(match[2]) or not model.endswith(SUFFIX))


def _from_hub(model: str, revision: str | None, need: Need) -> Path:
    """Returns a hub model's path. A process keeps to one commit, so a tokeniser read late matches its weights."""
    met, folder = _RESOLVED.get((model, revision), (need, None))
    if folder and met >= need:
        return folder
    folder = _recall(model, revision, need) or _fetch(model, revision, need)
    _RESOLVED[model, revision] = need, folder
    return folder


def _recall(model: str, revision: str | None, need: Need) -> Path | None:
    folder, (repository, _, tag) = recall_hub_folder(model, revision, need), model.partition(":")
    if not folder or not (path := cached_file(folder, repository, tag) if tag else folder):
        return None
    if (model, revision) in _RESOLVED:  # the Hub has just been asked
        return path if _RESOLVED[model, revision][1] == path else None
    return None if may_move(revision) else path


def _fetch(model: str, revision: str | None, need: Need) -> Path:
    from splitfire.loading import hub  # slow to import
    from splitfire.loading.gguf import hub as gguf_hub

    return (gguf_hub.fetch if ":" in model else hub.fetch)(model, revision, need)


def _as_path(model: str) -> Path:
    if not model:
        raise CheckpointError("the model's name is empty: give a folder, a GGUF file or a hub id")
    return Path(model).expanduser() if model.startswith("~/") else Path(model)


def _check_files(folder: Path, weights: bool) -> None:
    check_is_model(folder)
    if is_packed(folder):
        manifest = verified_manifest(folder)
        names = [member.name for member in manifest.weights] if weights else []
    else:
        names = weight_names(folder) if weights else []
    for name in names:
        with reading(folder / name):
            (folder / name).stat()
