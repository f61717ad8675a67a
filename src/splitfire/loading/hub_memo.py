"""Remembers the folder that the hub's client gave for a model, so that a later start need not import the client.

A memo knows nothing of the layout of the client's cache. It holds only while no file of that model there has changed,
so a revision that another program moved, or a file that was deleted, has the client asked again.
"""

import json
import os
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from splitfire.files import cache_folder
from splitfire.kv.keys import digest


class Need(IntEnum):
    """Which of a model's files must be there. Each includes those before it."""

    CONFIG = 0
    SMALL_FILES = 1
    WEIGHTS = 2


def recall(model: str, revision: str | None, need: Need) -> Path | None:
    with suppress(OSError, ValueError, TypeError):
        met, folder, watched, state = json.loads(_memo_path(model, revision).read_bytes())
        if met >= need and state == _state_of(Path(watched)) and Path(folder).is_dir():
            return Path(folder)
    return None


def remember(model: str, revision: str | None, need: Need, folder: Path, hub_cache: Path) -> None:
    """`folder` lies in the model's own part of `hub_cache`. A memo that cannot be written is only a slower start."""
    with suppress(OSError, ValueError):
        folder, hub_cache = folder.resolve(), hub_cache.resolve()
        watched, path = hub_cache / folder.relative_to(hub_cache).parts[0], _memo_path(model, revision)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps([need, str(folder), str(watched), _state_of(watched)]))  # a torn one is not JSON


def _memo_path(model: str, revision: str | None) -> Path:
    """Its name covers every variable that could move the client's cache, such as HF_HOME and HF_HUB_CACHE."""
    places = sorted(
        (name, str(Path(os.path.expandvars(value)).absolute()))
        for name, value in os.environ.items()
        if name == "HOME" or (name.startswith(("HF_", "HUGGINGFACE_", "XDG_")) and name.endswith(("HOME", "CACHE")))
    )
    return cache_folder() / "models" / digest(b"hub memo 1", json.dumps([model, revision, places]).encode()).hex()


def _state_of(folder: Path) -> str:
    """Hashes the names, sizes and times of all that is under the folder. A link counts as its target."""
    statuses = ((path, path.stat()) for path in sorted(folder.rglob("*")) if path.exists())
    return digest(*(os.fsencode(f"{path} {each.st_size} {each.st_mtime_ns}") for path, each in statuses)).hex()
