"""The list of a packed folder's files and their checksums. docs/packed-weights.md specifies it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from splitfire.errors import CheckpointError
from splitfire.files import MANIFEST, PACKED_SUFFIX, SMALL_FILES, damaged, is_member_name, parse_json, reading

FORMAT = "splitfire-packed"
VERSION = 1
_OPENING = b'{"blake3":"'
_SEALED_FROM = len(_OPENING) + 64


@dataclass(frozen=True)
class Member:
    name: str
    original_name: str
    original_blake3: str


@dataclass(frozen=True)
class PackedMember(Member):
    head_blake3: str  # covers all but the tiles, whose own checksums are in the head


@dataclass(frozen=True)
class Manifest:
    weights: tuple[PackedMember, ...]
    copies: tuple[Member, ...]

    def to_bytes(self) -> bytes:
        body = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        sealed = f'",{body[1:]}\n'.encode()
        return _OPENING + blake3(sealed).hexdigest().encode() + sealed


def is_packed(folder: Path) -> bool:
    """Returns whether the folder is packed. Packed files alone count, so that a lost manifest is reported missing."""
    return (folder / MANIFEST).exists() or any(folder.glob(f"*{PACKED_SUFFIX}"))


def check_version(path: Path, name: object, version: object) -> None:
    if name != FORMAT or not (str(version).isascii() and str(version).isdecimal()):
        raise damaged(path, f"it does not declare a version of the {FORMAT} format")
    if str(version) != str(VERSION):
        raise CheckpointError(
            f"{path} has packed format version {version}, but this release reads only version {VERSION}: "
            "upgrade Splitfire"
        )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        text = path.read_bytes()
    fields: dict[str, Any] = parse_json(path, text)
    check_version(path, fields.get("format"), fields.get("version"))
    if text[:_SEALED_FROM] != _OPENING + blake3(text[_SEALED_FROM:]).hexdigest().encode():
        raise damaged(path, "its checksum does not match")
    try:
        weights = tuple(PackedMember(**member) for member in fields["weights"])
        copies = tuple(Member(**member) for member in fields["copies"])
    except (KeyError, TypeError):
        raise damaged(path, "its list of files is malformed") from None
    if not all(is_member_name(m.name) and is_member_name(m.original_name) for m in weights + copies):
        raise damaged(path, "it names a file outside its folder")
    return Manifest(weights, copies)


def file_chunks(path: Path) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk


def verified_manifest(folder: Path) -> Manifest:
    """Reads the manifest, and checks the copied files, which are small. The weights are checked as they are read."""
    manifest = read_manifest(folder)
    listed = {folder / member.name for member in manifest.copies}
    for path in (path for pattern in SMALL_FILES for path in folder.glob(pattern) if path not in listed):
        raise CheckpointError(
            f"{path} was added after packing, so {MANIFEST} cannot check it: remove it, or pack again"
        )
    for member in manifest.copies:
        hasher = blake3()
        for chunk in file_chunks(folder / member.name):
            hasher.update(chunk)
        if hasher.hexdigest() != member.original_blake3:
            raise damaged(folder / member.name, f"its checksum does not match the one in {MANIFEST}")
    return manifest
