"""What a server sends does not act on the terminal of `chat` or `bench`."""

import json
import os
import pty
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from splitfire.v1 import gateway_pb2 as api
from splitfire.v1 import gateway_pb2_grpc
from support.cli import invoke
from support.stack import COMMAND

HOSTILE = "a\x1b]52;c;eA==\x07\x9b2J\r\x08\x7fé"
SHOWN = r"a\x1b]52;c;eA==\x07\x9b2J\x0d\x08\x7fé"


class HostileGateway(gateway_pb2_grpc.GatewayServiceServicer):
    def ListModels(self, request, context):
        return api.ListModelsResponse(models=[{"id": HOSTILE}])

    def Generate(self, request, context):
        if len(request.messages) > 1:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"you kept {request.messages[1].content}")
        yield from (api.GenerateResponse(text=character) for character in f"{HOSTILE}\n\tend")


@pytest.mark.parametrize("interactive", [False, True])
def test_chat_shows_escapes_as_text(interactive):
    server = grpc.server(ThreadPoolExecutor(1))
    gateway_pb2_grpc.add_GatewayServiceServicer_to_server(HostileGateway(), server)
    command = [*COMMAND, "chat", f"--grpc-port={server.add_insecure_port('127.0.0.1:0')}"]
    server.start()
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, b"Hi\nAgain\n\x04")
        source = {"stdin": terminal} if interactive else {"input": b"Hi\nAgain\n"}
        done = subprocess.run(command, capture_output=True, timeout=60, **source)
    finally:
        server.stop(0)
        os.close(keyboard)
        os.close(terminal)
    shown, errors = done.stdout.decode(), done.stderr.decode()
    assert f"{SHOWN}\n\tend\n" in shown and (f"Chatting with {SHOWN}." in shown) == interactive
    assert r"you kept a\x1b]52" in errors
    assert (shown + errors).replace("\n", "").replace("\t", "").isprintable()


class HostileServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": HOSTILE}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(400, {"error": {"message": HOSTILE}})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def test_bench_shows_escapes_as_text():
    with HTTPServer(("127.0.0.1", 0), HostileServer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        outcome = invoke("bench", f"--url=http://127.0.0.1:{server.server_port}", "--requests=1")
        server.shutdown()
    assert outcome.stdout.startswith(SHOWN) and r"HTTP 400: a\x1b]52" in outcome.stderr
    assert (outcome.stdout + outcome.stderr).replace("\n", "").isprintable()
