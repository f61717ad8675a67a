"""Tells whether the files of a stack's model are still those that its services loaded."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.spec.families import read_spec
from splitfire.spec.files import INDEX, MANIFEST, SMALL_FILES, TOKENIZERS, read_json
from splitfire.text.draft_check import check_draft_model

# Each file with its inode, size and times. Links are followed, and the change time shows a copy that kept the others.
Stamp = frozenset[tuple[Path, int, int, int, int]]

_PATTERNS = (*SMALL_FILES, INDEX, MANIFEST, "*.safetensors")


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    draft_folder: Path | None = None

    def stamp(self) -> Stamp:
        """Describes the files that a service may read, as they are now. It reads none of them."""
        found = []
        for folder in filter(None, (self.folder, self.draft_folder)):
            for pattern in _PATTERNS:
                with contextlib.suppress(OSError):  # a file that has just gone is a change like any other
                    for path in folder.glob(pattern):
                        status = path.stat()
                        found.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return frozenset(found)

    def check_whole(self) -> None:
        """Raises SplitfireError for files that no service could load, such as those of an unfinished copy."""
        from splitfire.weights.checkpoint import open_checkpoint  # imports numpy, which a start does without

        for folder in filter(None, (self.folder, self.draft_folder)):
            read_spec(folder)
            open_checkpoint(folder)
        if not any((self.folder / name).exists() for name in TOKENIZERS):
            raise CheckpointError(f"{self.folder} has no tokeniser")
        for name in SMALL_FILES:
            if name.endswith(".json") and (self.folder / name).exists():
                read_json(self.folder / name)
        if self.draft_folder:
            check_draft_model(str(self.draft_folder), self.folder)


def describe_change(old: Stamp, new: Stamp) -> str:
    first, *others = sorted({str(path) for path, *_ in old ^ new})
    return f"{first} and {len(others)} more" if others else first
