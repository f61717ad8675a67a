"""Mooncake's transfer engine, which moves bytes by RDMA where it finds such a device, and else by TCP."""

import ipaddress
import os
import socket
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.config import MIB
from splitfire.errors import ConfigError
from splitfire.kv.client.arena import Span
from splitfire.kv.client.transports import Batch, StoreError, buffer_for
from splitfire.rpc.channels import join_address

_STAGE_BYTES = 16 * MIB
_DEFAULTS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_TRANSFER_TIMEOUT": "5",  # in seconds, and the least that it takes
}

Bytes = NDArray[np.uint8]


def engine_type() -> Any:
    """Loads the library, and starts nothing."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise ConfigError(
            f"--kv-transport mooncake cannot load the transfer engine ({error}): "
            "install splitfire[mooncake], and the system's libibverbs1, libnuma1 and libcurl4"
        ) from None
    return TransferEngine


class Engine:
    """A transfer engine. It listens on every interface, and lets any peer read and write its registered memory."""

    def __init__(self, own_ip: str) -> None:
        self.native = engine_type()()
        # The protocol's name only chooses an allocator, which is not used. The devices that are found decide.
        if self.native.initialize(own_ip, "P2PHANDSHAKE", "tcp", ""):
            raise ConfigError(f"Mooncake's transfer engine cannot start on {own_ip}")
        self.segment = join_address(own_ip, self.native.get_rpc_port())
        self._registered: list[Bytes] = []  # for its whole life: a transfer that timed out may still be under way
        self._stages: list[Bytes] = []
        self._arena_ids: dict[str, bytes] = {}  # by segment

    def adopt(self, segment: str, arena_id: bytes) -> bool:
        """Notes a store's segment. Returns False if an earlier store had that name, since an engine never forgets."""
        return self._arena_ids.setdefault(segment, arena_id) == arena_id

    def register(self, memory: Bytes) -> int:
        """Registers memory for transfers, and returns its address."""
        if self.native.register_memory(memory.ctypes.data, memory.size):
            raise ConfigError(f"Mooncake cannot register {memory.size // MIB:,} MiB: is `ulimit -l` lower than that?")
        self._registered.append(memory)
        return memory.ctypes.data

    @contextmanager
    def stage(self) -> Iterator[Bytes]:
        """Lends a registered staging buffer to one thread."""
        try:
            stage = self._stages.pop()
        except IndexError:
            self.register(stage := np.empty(_STAGE_BYTES, np.uint8))
        try:
            yield stage
        finally:
            self._stages.append(stage)


def listening_ip(host: str) -> str:
    """Returns the address at which clients find a store that was given this `--host`."""
    host = host.strip("[]")
    try:
        ip = _ip_of(host)
        return _ip_of(socket.gethostname()) if ipaddress.ip_address(ip).is_unspecified else ip
    except OSError:
        raise ConfigError("--kv-transport mooncake cannot find this host's address: give it as --host") from None


def _ip_of(host: str) -> str:
    places = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(places, key=lambda place: place[0] != socket.AF_INET)[4][0])


class MooncakeTransport:
    """Moves bytes through a staging buffer, so that what is verified is a copy that no late transfer can reach."""

    name = "mooncake"
    _shared: Engine | None = None  # the process's latest
    _starting = threading.Lock()

    def __init__(self, segment: str, arena_address: int, arena_id: bytes) -> None:
        self._segment = segment
        self._arena_address = arena_address
        with self._starting:
            engine = self._shared
            while not (engine and engine.adopt(segment, arena_id)):
                engine = Engine(_ip_towards(segment))
            self._engine = MooncakeTransport._shared = engine

    def put(self, batch: Batch, blocks: Iterable[tuple[int, memoryview]]) -> None:
        with self._engine.stage() as stage:
            for number, data in blocks:
                for place, spans in _pieces(batch.spans[number - batch.first_block]):
                    stage[: place.stop - place.start] = np.asarray(data[place])
                    self._transfer(self._engine.native.batch_transfer_sync_write, batch, stage, spans)

    def get(self, batch: Batch) -> Generator[memoryview, None, None]:
        with self._engine.stage() as stage:
            for block_spans in batch.spans:
                data = buffer_for(block_spans)
                for place, spans in _pieces(block_spans):
                    self._transfer(self._engine.native.batch_transfer_sync_read, batch, stage, spans)
                    np.copyto(np.asarray(data[place]), stage[: place.stop - place.start])
                batch.check_time_left_s()
                yield data

    def _transfer(self, call: Any, batch: Batch, stage: Bytes, spans: Sequence[Span]) -> None:
        batch.check_time_left_s()
        lengths = [length for _, length in spans]
        here = np.cumsum([stage.ctypes.data, *lengths[:-1]]).tolist()
        if call(self._segment, here, [self._arena_address + offset for offset, _ in spans], lengths):
            raise StoreError(f"Mooncake's transfer with {self._segment} failed")


def _pieces(spans: Sequence[Span]) -> Iterator[tuple[slice, list[Span]]]:
    """Splits spans into pieces that fit a staging buffer. Yields where each is in the block, and in the arena."""
    start, size_bytes, piece = 0, 0, list[Span]()
    for offset, length in spans:
        while length:
            taken = min(length, _STAGE_BYTES - size_bytes)
            piece.append((offset, taken))
            offset, length, size_bytes = offset + taken, length - taken, size_bytes + taken
            if size_bytes == _STAGE_BYTES:
                yield slice(start, start + size_bytes), piece
                start, size_bytes, piece = start + size_bytes, 0, []
    if piece:
        yield slice(start, start + size_bytes), piece


def _ip_towards(segment: str) -> str:
    """Returns this host's address on the route there. No packet is sent."""
    host, _, port = segment.rpartition(":")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host.strip("[]"), int(port)))
        return str(probe.getsockname()[0])
