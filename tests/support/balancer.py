"""TCP proxies on loopback: a load balancer, and a slow link."""

import itertools
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

from support.floods import socket_to
from support.stack import fetch

PROBE_S = 0.5


@contextmanager
def balancing(urls):
    """Follows /health as a Kubernetes Service does, so an open connection stays where it is.

    Yields its own URL, and the list of the healthy ones.
    """
    healthy, turns, stopping = list(urls), itertools.count(), threading.Event()

    def is_healthy(url):
        with suppress(OSError):
            return fetch(f"{url}/health")[0] == 200

    def probe():
        while not stopping.wait(PROBE_S):
            healthy[:] = filter(is_healthy, urls)

    def choose():
        choices = list(healthy)
        return choices[next(turns) % len(choices)]

    with _proxy(choose) as address:
        threading.Thread(target=probe, daemon=True).start()
        try:
            yield f"http://{address}", healthy
        finally:
            stopping.set()


def throttled(address, bytes_per_s):
    """Yields an address that leads to `address`, at this rate in each direction."""
    return _proxy(lambda: address, bytes_per_s)


@contextmanager
def _proxy(choose, bytes_per_s=None):
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
                time.sleep(len(data) / bytes_per_s if bytes_per_s else 0)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def forward(client, *_):
        with suppress(OSError), socket_to(choose()) as server:
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()
