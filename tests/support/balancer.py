"""A TCP load balancer that follows /health, as a Kubernetes Service does: an open connection stays where it is."""

import itertools
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from support.stack import fetch

PROBE_S = 0.5


@contextmanager
def balancing(urls):
    """Yields its own URL, and the list of the healthy ones."""
    healthy, turns, stopping = list(urls), itertools.count(), threading.Event()

    def is_healthy(url):
        with suppress(OSError):
            return fetch(f"{url}/health")[0] == 200

    def probe():
        while not stopping.wait(PROBE_S):
            healthy[:] = filter(is_healthy, urls)

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def forward(client, *_):
        places = [urlsplit(url) for url in healthy]
        place = places[next(turns) % len(places)]
        with suppress(OSError), socket.create_connection((place.hostname, place.port)) as server:
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as listener:
        listener.daemon_threads = True
        for work in (probe, listener.serve_forever):
            threading.Thread(target=work, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_address[1]}", healthy
        finally:
            stopping.set()
            listener.shutdown()
