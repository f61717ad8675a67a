"""The names of GGUF files: the parts of a split file, and the file that a tag such as Q4_K_M stands for."""

import re
from collections.abc import Iterable
from pathlib import Path

from splitfire.errors import CheckpointError

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_NO_TEXT_MODEL = re.compile(r"mmproj|(^|/)(mtp|imatrix)[-_.]", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Returns whether a model's path is a GGUF file, by its suffix or else by its first bytes."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == SUFFIX:
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def part_names(name: str) -> list[str]:
    """Lists all parts of the model that the named file belongs to, in order. A file that is not split has one."""
    part = _PART.fullmatch(name)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def model_names(files: Iterable[str]) -> list[str]:
    """Lists the GGUF text models among a repository's files, each by its first part."""
    models = {name for name in files if name.lower().endswith(SUFFIX) and not _NO_TEXT_MODEL.search(name)}
    return sorted({part_names(name)[0] for name in models})


def tagged_file(repository: str, tag: str, files: Iterable[str]) -> str | None:
    """Returns the first part of the model whose name has the tag as a whole word, or is the tag. Case is ignored."""
    models, wanted = model_names(files), part_names(tag)[0].lower()
    word = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])")
    found = [name for name in models if name.lower() == wanted] or [
        name for name in models if word.search(name.lower())
    ]
    # Some repositories have one model both whole and in parts.
    found = [name for name in found if not ((part := _PART.fullmatch(name)) and part["stem"] + part["suffix"] in found)]
    if len(found) > 1:
        raise CheckpointError(f"{repository}:{tag} could be {' or '.join(found)}: give that name after the colon")
    return found[0] if found else None


def cached_file(snapshot: Path, repository: str, tag: str) -> Path | None:
    """Returns the first part of the tagged model in the hub client's folder for a commit, if all parts are there."""
    files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    first = tagged_file(repository, tag, files)
    return snapshot / first if first and files.issuperset(part_names(first)) else None
