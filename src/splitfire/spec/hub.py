"""Models on the Hugging Face Hub. A cached one is found without the network, and without importing the client."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.spec.files import CONFIG, INDEX, MANIFEST, SMALL_FILES, TOKENIZERS, WEIGHTS, read_json, weight_names
from splitfire.spec.manifest import read_manifest


def is_hub_id(model: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII) is not None


def fetch(model: str, revision: str | None, *, weights: bool) -> Path:
    """The snapshot's folder, after downloading whichever of the files that serving needs it lacks."""
    folder = _cached_snapshot(model, revision or "main")
    listing = _cached_listing(folder) if folder else None
    if folder and listing and not _missing(folder, listing, weights):
        return folder
    try:
        return _download(model, revision, weights)
    except CheckpointError:
        # Other tools leave snapshots without a listing. With the Hub out of reach, one that looks whole will do.
        if folder and not listing and _looks_whole(folder, weights):
            return folder
        raise


def fetch_config(model: str, revision: str | None) -> Path:
    if (folder := _cached_snapshot(model, revision or "main")) and (folder / CONFIG).exists():
        return folder / CONFIG
    return _download(model, revision, weights=False, only_config=True) / CONFIG


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(hub)).expanduser().resolve()


def _cached_snapshot(model: str, revision: str) -> Path | None:
    repository = _hub_cache() / f"models--{model.replace('/', '--')}"
    try:
        commit = revision if _is_commit(revision) else (repository / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    folder = repository / "snapshots" / commit
    return folder if _is_commit(commit) and folder.is_dir() else None


def _is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def _cached_listing(folder: Path) -> Collection[str] | None:
    """All of the commit's files, as huggingface_hub noted them. It tells an absent file from one not yet fetched."""
    try:
        files = read_json(folder.parents[1] / "trees" / f"{folder.name}.json").get("files")
    except CheckpointError:
        return None
    return files if isinstance(files, dict) else None


def _missing(folder: Path, listing: Collection[str], weights: bool) -> list[str]:
    """An index or a manifest names further files, so the answer can grow once that has arrived."""
    names = [name for name in listing if any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)]
    if MANIFEST in listing:
        names.append(MANIFEST)
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            names += [member.name for member in manifest.copies + (manifest.weights if weights else ())]
    elif weights and WEIGHTS in listing:
        names.append(WEIGHTS)
    elif weights and INDEX in listing:
        names += weight_names(folder) if (folder / INDEX).exists() else [INDEX]
    return [name for name in names if name in listing and not (folder / name).exists()]


def _looks_whole(folder: Path, weights: bool) -> bool:
    try:
        names = [CONFIG, *(weight_names(folder) if weights and not (folder / MANIFEST).exists() else ())]
    except CheckpointError:
        return False
    return all((folder / name).exists() for name in names) and any((folder / name).exists() for name in TOKENIZERS)


def _download(model: str, revision: str | None, weights: bool, only_config: bool = False) -> Path:
    import glob

    from huggingface_hub import HfApi, snapshot_download

    try:
        # This comes first because snapshot_download hides a refusal or a dead network behind a partial snapshot.
        info = HfApi().model_info(model, revision=revision, timeout=30)
        listing = {file.rfilename for file in info.siblings or ()}
        if CONFIG not in listing:
            raise CheckpointError(f"{model} has no {CONFIG}: it is not a model in the transformers layout")
        if weights and not listing & {WEIGHTS, INDEX, MANIFEST}:
            raise CheckpointError(f"{model} has no safetensors weights: expected {WEIGHTS} or {INDEX}")
        if only_config:
            listing = {CONFIG}
        folder = _hub_cache() / f"models--{model.replace('/', '--')}" / "snapshots" / str(info.sha)
        asked: set[str] = set()
        # At least one call, which records the revision and the listing for the next start.
        names = _missing(folder, listing, weights) or [CONFIG]
        while names:
            if asked.issuperset(names):
                raise CheckpointError(f"cannot download {names[0]} of {model}: the connection to the Hub failed")
            asked.update(names)
            patterns = [glob.escape(name) for name in names]
            folder = Path(snapshot_download(model, revision=revision, cache_dir=_hub_cache(), allow_patterns=patterns))
            names = _missing(folder, listing, weights)
    except CheckpointError:
        raise
    except Exception as error:  # the client passes on whatever its HTTP and Xet libraries raise
        raise CheckpointError(_explain(error, model, revision)) from None
    return folder


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated: accept its terms at https://huggingface.co/{model}, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{model} is neither a folder nor a model on the Hugging Face Hub (for a private one, set HF_TOKEN)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not a folder and is not fully cached, and HF_HUB_OFFLINE forbids downloading it"
    if isinstance(error, errors.HfHubHTTPError):
        cause = f"the Hub answered with HTTP {error.response.status_code}"
    else:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return f"{model} is not a folder and is not fully cached, and downloading it failed: {cause}"
