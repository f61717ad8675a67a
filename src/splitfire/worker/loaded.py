"""What a worker needs of a runner, beyond what its engine does."""

from typing import Protocol

from splitfire.engine.interfaces import DraftRunner, ModelRunner
from splitfire.kv.client.pages import GroupPages
from splitfire.v1.status_pb2 import RankStatus


class LoadedModel(ModelRunner, Protocol):
    group_pages: tuple[GroupPages, ...]
    kernels_name: str
    reductions: str

    def rank_statuses(self) -> list[RankStatus]: ...

    def load_draft(self) -> DraftRunner: ...

    def close(self) -> None:
        """No step and no copy follows."""
