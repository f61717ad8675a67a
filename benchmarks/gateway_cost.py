"""What the gateway's CPU pays for each streamed token, beside the floor: a loop that only writes the same events.

A model whose steps cost next to nothing serves 256 chat streams. The floor is a server that sends each connection the
bytes that the gateway sent, with one write a token and the gateway's mean time between steps. Over gRPC, the streams
run once through the gateway's relay and once straight to the library's server behind it.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket
import statistics
import time
from functools import partial
from urllib.parse import urlsplit

import grpc
import psutil
import uvloop
from measure import print_table

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.stack import serve
from support.tiny_model import tiny_model

STREAMS = 256
FLAGS = ("--threads=1", f"--max-num-seqs={STREAMS}", "--kv-cache-memory=256MiB")


def chat(index):
    return [{"role": "user", "content": f"Tell story {index}"}]


async def http_streams(port, tokens):
    """Returns the raw response of each stream."""

    async def one(index):
        settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        body = json.dumps({"messages": chat(index), **settings})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        response = await reader.read()
        writer.close()
        assert response.count(b"data: {") >= tokens, response[-300:]
        return response

    return await asyncio.gather(*map(one, range(STREAMS)))


async def grpc_streams(port, tokens):
    async def one(index):
        sampling = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        messages = [each async for each in stub.Generate(GenerateRequest(messages=chat(index), sampling=sampling))]
        assert len(messages) == tokens

    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        stub = GatewayServiceStub(channel)
        await asyncio.gather(*map(one, range(STREAMS)))


def serve_floor(listener, writes, step_s):
    """Waits for STREAMS requests, and answers each with `writes`, one a step. It does so again and again."""

    async def main():
        ready = asyncio.Queue()

        class Connection(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport = transport

            def data_received(self, data):
                ready.put_nowait(self.transport)

        await asyncio.get_running_loop().create_server(Connection, sock=listener, backlog=STREAMS)
        while True:
            transports = [await ready.get() for _ in range(STREAMS)]
            start_s = time.monotonic()
            for step, data in enumerate(writes, 1):
                for transport in transports:
                    transport.write(data)
                await asyncio.sleep(max(start_s + step * step_s - time.monotonic(), 0))
            for transport in transports:
                transport.close()

    uvloop.run(main())


def start_floor(response, step_s):
    """Returns the process and the port of a server that replays a response, an HTTP chunk at a time."""
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as listener:
        writes = re.split(rb"(?<=\n\n\r\n)", response)
        process = multiprocessing.get_context("spawn").Process(
            target=serve_floor, args=(listener, writes, step_s), daemon=True
        )
        process.start()
        return process, listener.getsockname()[1]


def microseconds_a_token(pid, streams, tokens):
    process = psutil.Process(pid)
    before_s = sum(process.cpu_times()[:2])
    asyncio.run(streams(tokens))
    return 1e6 * (sum(process.cpu_times()[:2]) - before_s) / (STREAMS * tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200)
    options = parser.parse_args()
    with tiny_model(letters_only=True) as model, serve(*FLAGS, model=model) as stack:
        pid, http_port = stack.service("gateway")["pid"], urlsplit(stack.url).port
        relay_port = stack.status()["grpc_port"]
        listening = {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}
        [library_port] = listening - {http_port, relay_port}
        start_s = time.monotonic()
        response = asyncio.run(http_streams(http_port, options.tokens))[0]
        floor, floor_port = start_floor(response, (time.monotonic() - start_s) / options.tokens)
        asyncio.run(http_streams(floor_port, options.tokens))  # its imports must not count
        cases = {
            "HTTP": (pid, partial(http_streams, http_port)),
            "The floor": (floor.pid, partial(http_streams, floor_port)),
            "gRPC": (pid, partial(grpc_streams, relay_port)),
            "gRPC without the relay": (pid, partial(grpc_streams, library_port)),
        }
        costs = {name: [] for name in cases}
        for _ in range(options.rounds):
            for name, case in cases.items():
                costs[name].append(microseconds_a_token(*case, options.tokens))
        floor.terminate()
    rows = [
        (name, f"{statistics.median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}") for name, each in costs.items()
    ]
    print_table(["µs of CPU a token", "Median", "Range"], rows)


if __name__ == "__main__":
    main()
