"""The part of a ready worker's status that is the same for every kind of model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from splitfire.v1.status_pb2 import RankStatus, ServiceStatus

if TYPE_CHECKING:
    from splitfire.engine.engine import Engine
    from splitfire.engine.pooling.engine import PoolingEngine


def ready_status(
    role: str, engine: "Engine | PoolingEngine", ranks: Sequence[RankStatus], own: ServiceStatus
) -> ServiceStatus:
    """Returns `own`, with the worker's role, its load, its ranks and their memory filled in."""
    own.role, own.state = role, "ready"
    own.requests, own.queued_requests, own.load_seconds = engine.requests, engine.queued, engine.load.seconds
    own.weight_bytes, own.kv_bytes = sum(rank.weight_bytes for rank in ranks), sum(rank.kv_bytes for rank in ranks)
    own.ranks.extend(ranks)
    return own
