"""Floods for a gateway that the caller has started. Each is bounded, and returns a count of the answers that it got."""

import asyncio
import resource
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest

from splitfire.v1.gateway_pb2 import GenerateRequest

MB = 1_000_000
GENERATE = "/splitfire.v1.GatewayService/Generate"
WATCH = "/grpc.health.v1.Health/Watch"


def resident_mb(pid):
    return psutil.Process(pid).memory_info().rss / MB


def peak_mb(pid):
    """The most that the process has held since the last call."""
    with open(f"/proc/{pid}/status") as status, open(f"/proc/{pid}/clear_refs", "w") as reset:  # noqa: PTH123
        [peak_kb] = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
        reset.write("5")
    return peak_kb * 1024 / MB


def socket_to(address):
    place = urlsplit(address if "//" in address else f"//{address}")
    return socket.create_connection((place.hostname, place.port), timeout=120)


def head_of(path, body_bytes, key=None):
    bearer = f"Authorization: Bearer {key}\r\n" if key else ""
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{bearer}Content-Length: {body_bytes}\r\n\r\n".encode()


def status_on(link):
    """The status of the response, or None if the connection ends without one."""
    with suppress(ConnectionError):
        if line := link.recv(65536):
            return int(line.split()[1])
    return None


def calls(gateway, method, message, count, at_once, key=None):
    """Counts the status of each call, or OK once it has a response."""

    async def call(channel, room):
        async with room:
            stream = channel.unary_stream(method)(message, metadata=metadata, timeout=240)
            try:
                await stream.read()
            except grpc.RpcError as error:
                return error.code().name
            stream.cancel()
            return "OK"

    async def main():
        async with grpc.aio.insecure_channel(gateway.grpc_address) as channel:
            room = asyncio.Semaphore(at_once)
            return Counter(await asyncio.gather(*(call(channel, room) for _ in range(count))))

    metadata = [("authorization", f"Bearer {key}")] if key else []
    return asyncio.run(main())


def huge_health_watches(gateway, key=None):
    """They carry no key, whatever the caller has."""
    return calls(gateway, WATCH, HealthCheckRequest(service="s" * 30 * MB).SerializeToString(), 17, 17)


def empty_messages(gateway, key=None, count=1):
    return calls(gateway, GENERATE, GenerateRequest(messages=[{}]).SerializeToString() * 15_000_000, count, 1, key)


def huge_prompts(gateway, key=None, count=60):
    return calls(gateway, GENERATE, GenerateRequest(prompt="a" * 30 * MB).SerializeToString(), count, 1, key)


def huge_headers(gateway, key=None, count=1):
    answers, head = Counter(), b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Padding: " + b"a" * (40 << 20)
    for _ in range(count):
        with socket_to(gateway.url) as link:
            with suppress(ConnectionError):
                link.sendall(head)
                link.sendall(b"\r\n\r\n")
            answers[status_on(link)] += 1
    return answers


def idle_connections(address, held: ExitStack, count=1080):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    return [held.enter_context(socket_to(address)) for _ in range(count)]


def unfinished_bodies(gateway, held: ExitStack, key=None, count=30, size_bytes=31 * MB):
    """Returns the sockets. Each body lacks its last byte."""
    links, body = idle_connections(gateway.url, held, count), b" " * (size_bytes - 1)
    for link in links:
        with suppress(ConnectionError):
            link.sendall(head_of("/v1/completions", size_bytes, key))
            link.sendall(body)
    return links


def abandoned_tokenize_calls(gateway, key=None, count=6):
    body = b'{"prompt": "%s"}' % (b" " * 1_600_000)
    with ExitStack() as held:
        for link in idle_connections(gateway.url, held, count):
            link.sendall(head_of("/tokenize", len(body), key) + body)
        time.sleep(0.5)
    return Counter({"hung up": count})
