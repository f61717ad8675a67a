"""The responses that later requests may refer to. They are kept in memory, for their tenant only."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from splitfire.errors import Code, RequestError

# A response is forgotten when nothing has referred to it for this long.
EXPIRY_S = 3600.0
# Roughly what Python takes for a response or an item, beside its JSON.
_OVERHEAD_BYTES = 400


class NotStored(RequestError):
    """A request refers to a response or an item that the store does not have."""

    def __init__(self, message: str, field: str, reason: str) -> None:
        super().__init__(message, Code.NOT_FOUND, field)
        self._reason = reason

    @property
    def reason(self) -> str:
        return self._reason


@dataclass(slots=True)
class StoredResponse:
    """One response, as JSON. It holds only its own turn, so a conversation takes memory in proportion to its length."""

    id: str
    previous_id: str | None
    input: bytes  # an array of items, with no references
    output: Mapping[str, bytes]  # each item, by its id
    body: bytes
    used_s: float = 0.0

    @property
    def size_bytes(self) -> int:
        items = sum(len(item) + _OVERHEAD_BYTES for item in self.output.values())
        return len(self.input) + len(self.body) + items + _OVERHEAD_BYTES


@dataclass(slots=True)
class _Partition:
    """One tenant's responses."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)  # least recently used first
    by_item: dict[str, StoredResponse] = field(default_factory=dict)
    size_bytes: int = 0


class ResponseStore:
    """A bounded store. When it is full, the tenant that holds the most loses its least recently used response."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.size_bytes = 0
        self._partitions: dict[bytes, _Partition] = {}
        self._timer: asyncio.TimerHandle | None = None

    def put(self, tenant: bytes, response: StoredResponse) -> bool:
        """Returns whether the response is kept, which one that is too large for the store is not."""
        if (size_bytes := response.size_bytes) > self.limit_bytes:
            return False
        partition = self._partitions.setdefault(tenant, _Partition())
        partition.responses[response.id] = response
        partition.by_item.update(dict.fromkeys(response.output, response))
        partition.size_bytes += size_bytes
        self.size_bytes += size_bytes
        # Its earlier turns count as used after it, so that a conversation loses its end first, and not its start.
        self._use_chain(partition, response.id)
        while self.size_bytes > self.limit_bytes:
            largest = max(self._partitions.values(), key=lambda each: each.size_bytes)
            self._remove(largest, next(iter(largest.responses)))
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(EXPIRY_S, self._expire)
        return response.id in partition.responses

    def get(self, tenant: bytes, response_id: str) -> StoredResponse:
        chain = self._use_chain(self._partition(tenant), response_id)
        if not chain:
            raise self._missing(f"Response with id {response_id[:200]!r}", "response_id", "response_not_found")
        return chain[0]

    def delete(self, tenant: bytes, response_id: str) -> None:
        self.get(tenant, response_id)
        self._remove(self._partitions[tenant], response_id)

    def conversation(self, tenant: bytes, response_id: str) -> list[StoredResponse]:
        """Returns a response with all that came before it, oldest first."""
        chain = self._use_chain(self._partition(tenant), response_id)
        if missing := chain[-1].previous_id if chain else response_id:
            what = f"Previous response with id {missing[:200]!r}"
            raise self._missing(what, "previous_response_id", "previous_response_not_found")
        return chain[::-1]

    def item(self, tenant: bytes, item_id: str, field: str) -> bytes:
        partition = self._partition(tenant)
        if (response := partition.by_item.get(item_id)) is None:
            raise self._missing(f"Item with id {item_id[:200]!r}", field, "item_not_found")
        self._use(partition, response)
        return response.output[item_id]

    def _partition(self, tenant: bytes) -> _Partition:
        return self._partitions.get(tenant) or _Partition()

    def _use_chain(self, partition: _Partition, response_id: str | None) -> list[StoredResponse]:
        """Returns a response and its earlier turns, newest first, as far as they are kept."""
        chain = []
        while response_id and (response := partition.responses.get(response_id)):
            self._use(partition, response)
            chain.append(response)
            response_id = response.previous_id
        return chain

    def _use(self, partition: _Partition, response: StoredResponse) -> None:
        response.used_s = time.monotonic()
        partition.responses.move_to_end(response.id)

    def _remove(self, partition: _Partition, response_id: str) -> None:
        response = partition.responses.pop(response_id)
        for item_id in response.output:
            del partition.by_item[item_id]
        partition.size_bytes -= response.size_bytes
        self.size_bytes -= response.size_bytes

    def _expire(self) -> None:
        """Runs by a timer, so that an idle gateway forgets too."""
        now_s, due_s = time.monotonic(), []
        for partition in self._partitions.values():
            while (oldest := next(iter(partition.responses.values()), None)) and oldest.used_s + EXPIRY_S <= now_s:
                self._remove(partition, oldest.id)
            if oldest:
                due_s.append(oldest.used_s + EXPIRY_S)
        self._timer = asyncio.get_running_loop().call_later(min(due_s) - now_s, self._expire) if due_s else None

    def _missing(self, what: str, field: str, reason: str) -> NotStored:
        why = "it has expired, was not stored, or was made by another gateway"
        why = why if self.limit_bytes else "this server stores nothing, since --responses-store-memory is 0"
        return NotStored(f"{what} not found: {why}. Send the whole conversation in input", field, reason)
