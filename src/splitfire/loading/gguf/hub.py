"""Finds `repository:TAG` on the Hugging Face Hub. Its client downloads the weights, into that client's cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub as client
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from splitfire.errors import CheckpointError
from splitfire.kv.keys import digest
from splitfire.loading.gguf.folder import derived_folder, is_intact
from splitfire.loading.gguf.header import Source
from splitfire.loading.gguf.names import cached_file, model_names, part_names, tagged_file
from splitfire.loading.hub import PROBE_TIMEOUT_S, explain, served_commit
from splitfire.loading.memos import Need, hub_memo_path, may_move, remember_hub_folder, remembered


def fetch(model: str, revision: str | None, need: Need) -> Path:
    """Returns the first part of the cached GGUF. If only its small files are needed, that may be their folder."""
    repository, _, tag = model.partition(":")
    try:
        snapshot = _cached_snapshot(repository, revision)
        path = snapshot and cached_file(snapshot, repository, tag)
        if not (snapshot and path) or _has_moved(repository, revision, snapshot, path):
            if need is not Need.WEIGHTS:
                return _small_files(model, revision)
            snapshot, path = _download(model, revision)
    except CheckpointError:
        raise
    except Exception as error:  # the client passes on whatever its HTTP and Xet libraries raise
        raise CheckpointError(explain(error, repository, revision)) from None
    remember_hub_folder(model, revision, Need.WEIGHTS, snapshot, Path(constants.HF_HUB_CACHE))
    return path


def _has_moved(repository: str, revision: str | None, snapshot: Path, path: Path) -> bool:
    file = path.relative_to(snapshot).as_posix()
    return may_move(revision) and served_commit(repository, file, revision) not in (None, snapshot.name)


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError):
        folder = client.snapshot_download(repository, revision=revision, local_files_only=True, ignore_patterns="*")
        return Path(folder).resolve()
    return None


def _listed_parts(model: str, revision: str | None) -> list[str]:
    repository, _, tag = model.partition(":")
    info = client.model_info(repository, revision=revision, timeout=PROBE_TIMEOUT_S)
    files = [each.rfilename for each in info.siblings or ()]
    if not (first := tagged_file(repository, tag, files)):
        others = ", ".join(model_names(files))
        raise CheckpointError(f"{repository} has no GGUF file for {tag!r}" + (f", only {others}" if others else ""))
    for name in part_names(first):
        if name not in files:
            raise CheckpointError(f"{repository} lacks {name}, which is a part of {model}")
    return part_names(first)


def _download(model: str, revision: str | None) -> tuple[Path, Path]:
    """Returns the commit's folder and the first part. The headers come first, so that a refusal costs no download."""
    repository, names = model.partition(":")[0], _listed_parts(model, revision)
    _derive(repository, revision, names)
    first = Path(client.hf_hub_download(repository, names[0], revision=revision))
    snapshot = first.parents[names[0].count("/")].resolve()
    for name in names[1:]:
        client.hf_hub_download(repository, name, revision=snapshot.name)
    return snapshot, snapshot / names[0]


def _small_files(model: str, revision: str | None) -> Path:
    """Reads only the headers. If the Hub is away, it returns what they last gave."""
    last = hub_memo_path(model + " headers", revision)
    try:
        names = _listed_parts(model, revision)
    except (CheckpointError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:  # as in `fetch`
        with suppress(OSError, ValueError):
            if is_intact(folder := Path(last.read_text())):
                return folder
        raise
    folder = _derive(model.partition(":")[0], revision, names)
    with suppress(OSError, ValueError):
        last.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        last.write_text(str(folder.absolute()))
    return folder


def _derive(repository: str, revision: str | None, names: list[str]) -> Path:
    # The commit is the one that serves the file. A mirror's description of the model may name another.
    first = client.get_hf_file_metadata(client.hf_hub_url(repository, names[0], revision=revision))

    def source(name: str) -> Source:
        url = client.hf_hub_url(repository, name, revision=first.commit_hash or revision)
        size_bytes = first.size if name == names[0] else client.get_hf_file_metadata(url).size
        return Source(f"{repository}/{name}", size_bytes or 0, partial(_read, url))

    identity = f"{repository} {first.commit_hash} {first.etag} {names[0]}".encode()
    return derived_folder(
        PurePosixPath(names[0]).name,
        lambda: [source(name) for name in names],
        lambda kind, compute: remembered(digest(kind, identity), compute),
    )


def _read(url: str, offset: int, size_bytes: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size_bytes - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        data, skipped = bytearray(), 0 if response.status_code == 206 else offset  # a mirror may ignore the range
        for chunk in response.iter_bytes():
            data += chunk[skipped:]
            skipped = max(skipped - len(chunk), 0)
            if len(data) >= size_bytes:
                break
    return bytes(data[:size_bytes])
