"""Keeps a GGUF's derived config and tokeniser as an ordinary folder in the cache, so a later start parses no header.

A folder is named by the headers that it came from, and a memo leads to it from the files' identity.
"""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from splitfire.files import cache_folder, reading
from splitfire.kv.keys import digest
from splitfire.loading.gguf.names import is_gguf, part_paths
from splitfire.loading.memos import remembered_digest

if TYPE_CHECKING:
    from splitfire.loading.gguf.derivation import GgufModel
    from splitfire.loading.gguf.header import Source

MAX_FOLDERS = 32
_SIZES = "sizes.json"  # of the other files. It shows one that a power cut or a cleaner has cut short or removed

Remember = Callable[[bytes, Callable[[], bytes]], bytes]  # a memo for one model: from a kind of result, and its maker


def small_files(model: Path) -> Path:
    """Returns the folder that has the config and the tokeniser of a model's folder or GGUF file."""
    if not is_gguf(model):
        return model
    paths, statuses = part_paths(model), []
    for path in paths:
        with reading(path):
            statuses.append(path.stat())

    def sources() -> list["Source"]:
        from splitfire.loading.gguf.header import Source

        return [
            Source(str(path), each.st_size, partial(_read, path)) for path, each in zip(paths, statuses, strict=True)
        ]

    return derived_folder(paths[0].name, sources, lambda kind, compute: remembered_digest(statuses, compute, kind))


def derived_folder(name: str, sources: Callable[[], Sequence["Source"]], remember: Remember) -> Path:
    """Returns the folder for a model, and calls `sources` only if there is none yet."""

    @cache
    def model() -> "GgufModel":
        from splitfire.loading.gguf.derivation import GgufModel

        return GgufModel(sources())

    def made() -> bytes:
        # The file's name is there for whoever reads an error.
        leaf = f"{digest(_code_digest(), model().digest()).hex()[:32]}-{name[-50:]}"
        if not _find(leaf):
            _write(leaf, model().small_files())
        return os.fsencode(leaf)

    remembered = os.fsdecode(remember(b"gguf folder" + _code_digest() + os.fsencode(name), made))
    folder = _find(remembered) or _find(os.fsdecode(made()))
    assert folder
    return folder


def is_intact(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _read(path: Path, offset: int, size_bytes: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        return file.read(size_bytes)


@cache
def _code_digest() -> bytes:
    """Hashes this package, so that no release reads what another derived."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _find(leaf: str) -> Path | None:
    if is_intact(folder := cache_folder() / "gguf" / leaf):
        with suppress(OSError):
            os.utime(folder)  # marks it as recently used
        return folder
    return _private_root() / leaf if _private_root.cache_info().currsize and is_intact(_private_root() / leaf) else None


def _write(leaf: str, files: Mapping[str, bytes]) -> None:
    root = cache_folder() / "gguf"
    try:
        _write_under(root, leaf, files)
    except OSError:
        with reading(Path(tempfile.gettempdir())):
            _write_under(_private_root(), leaf, files)
        return
    with suppress(OSError):
        for old in sorted(root.iterdir(), key=lambda folder: folder.stat().st_mtime_ns)[:-MAX_FOLDERS]:
            shutil.rmtree(old)


def _write_under(root: Path, leaf: str, files: Mapping[str, bytes]) -> None:
    """Puts each file in place in one step. Other processes may be writing the same bytes, or reading them."""
    folder = root / leaf
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for name, data in {
            **files,
            _SIZES: json.dumps({name: len(data) for name, data in files.items()}).encode(),
        }.items():
            Path(staging, name).write_bytes(data)
            Path(staging, name).replace(folder / name)


@cache
def _private_root() -> Path:
    """Returns this process's stand-in for a cache folder that cannot be written."""
    root = tempfile.mkdtemp(prefix="splitfire-gguf-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
