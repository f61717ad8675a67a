"""The rendezvous store of `torch.distributed`, and the host's arrays between ranks that share no memory.

Importing torch costs each rank a second and much memory, so only ranks that need this module import it.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from splitfire.config import LOOPBACK
from splitfire.errors import ConfigError
from splitfire.kernels.batch import DeviceArray

RENDEZVOUS_TIMEOUT_S = 900.0  # how long ranks wait for each other to start

# Also the limit of one operation. The process group notices a lost rank long before.
TIMEOUT = timedelta(seconds=RENDEZVOUS_TIMEOUT_S)


class Rendezvous:
    def __init__(self, store: Store, port: int = 0) -> None:
        self.port = port
        self._store = PrefixStore("splitfire", store)

    @classmethod
    def of_torchrun(cls) -> Self:
        with refusing("cannot reach the rendezvous store at MASTER_ADDR and MASTER_PORT"):
            return cls(next(rendezvous("env://", timeout=TIMEOUT))[0])

    @classmethod
    def serve_on_loopback(cls) -> Self:
        """Starts a store on loopback. Left to itself, it would listen on every address."""
        listener = socket.create_server((LOOPBACK, 0))
        port, fd = listener.getsockname()[1], listener.detach()
        return cls(TCPStore(LOOPBACK, port, is_master=True, timeout=TIMEOUT, master_listen_fd=fd), port)

    @classmethod
    def on_loopback(cls, port: int) -> Self:
        return cls(TCPStore(LOOPBACK, port, timeout=TIMEOUT))

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        with refusing("rank 0 did not come to the rendezvous"):
            return self._store.get(key)

    def store_of(self, name: str) -> Store:
        return PrefixStore(name, self._store)

    def gloo(self, name: str, rank: int, size: int, address: str) -> Any:
        """Connects the ranks that give this name, each from its own address."""
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        with refusing("cannot connect the ranks over gloo"):
            device = gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=address)
            options._devices, options._timeout, options._threads = [device], TIMEOUT, 1
            return gloo(self.store_of(name), rank, size, options)


class Group:
    """A gloo communicator: the `Peers` of a stage, or the `PipelineLink` between two ranks of adjacent stages."""

    def __init__(self, backend: Any) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._backend = backend
        self._sending: Any = None

    def shared_memory(self, size_bytes: int) -> memoryview | None:
        return None

    def all_gather(self, own: DeviceArray, everyone: DeviceArray) -> None:
        with connected():
            self._backend.allgather([list(torch.as_tensor(everyone))], [torch.as_tensor(own)]).wait()

    def all_to_all(self, own: DeviceArray, theirs: DeviceArray) -> None:
        with connected():
            self._backend.alltoall_base(torch.as_tensor(theirs), torch.as_tensor(own), [], []).wait()

    def ready(self, timeout_s: float) -> bool:
        return False

    def send_array(self, array: DeviceArray) -> None:
        """Sends a copy, so that this stage can go on before the next is ready."""
        with connected():
            if self._sending is not None:
                self._sending.wait()
            self._sending = self._backend.send([torch.from_numpy(np.asarray(array).copy())], 1, 0)

    def receive_array(self, into: DeviceArray) -> None:
        landing = np.empty(into.shape, np.float32)
        with connected():
            self._backend.recv([torch.from_numpy(landing)], 0, 0).wait()
        np.asarray(into)[...] = landing


@contextmanager
def connected() -> Iterator[None]:
    """Turns torch's error for a lost peer into ConnectionError."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(str(error)) from error


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turns torch's error at start-up into a ConfigError of one line."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"{problem}: {str(error).splitlines()[0]}") from None
