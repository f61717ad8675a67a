"""What real clients do to a connection: upgrade offers, compressed bodies, HTTP/1.0, and long waits."""

import asyncio
import gzip
import json
import re
import shutil
import subprocess
import zlib
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
import zstandard

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.api.sse import EventStream
from support.fake_worker import CONTEXT, END_TOKEN, FakeWorker
from support.floods import socket_to
from support.http_api import http_server
from support.scripted import HI, gateway_in_process
from support.stack import MODEL, connect, wait_for

BODY = json.dumps({"prompt": "a", "max_tokens": 2}).encode()
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
LAST = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
COMPRESS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


def exchange(gateway, *writes):
    with socket_to(gateway.url) as link:
        for data in writes:
            link.sendall(data)
        return link.makefile("rb").read()


def post(gateway, body, encoding):
    with connect(gateway.url) as link:
        link.request("POST", "/v1/completions", body, {"Content-Encoding": encoding})
        response = link.getresponse()
        return response.status, response.headers, json.loads(response.read())


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY),
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY),
    ],
    ids=["length", "chunks"],
)
def test_an_offer_of_http_2_is_declined_and_the_body_is_read(gateway, rest):
    request = b"POST /v1/completions HTTP/1.1\r\n" + H2C + rest
    for writes in ([request * 2 + LAST], [*(bytes([byte]) for byte in request), request, LAST]):
        answer = exchange(gateway, *writes)
        assert answer.count(b"HTTP/1.1 200 OK") == 3 and answer.count(b'"text":" word word"') == 2


def test_other_upgrades_are_plain_requests(gateway):
    websocket = b"GET /health HTTP/1.1\r\nConnection: upgrade, close\r\nUpgrade: websocket\r\n\r\n"
    assert exchange(gateway, websocket).startswith(b"HTTP/1.1 200 ")
    assert exchange(gateway, b"CONNECT /health HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 400 ")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_http_2(gateway):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", f"{gateway.url}/v1/completions", "-d", BODY]
    outcome = subprocess.run(command, capture_output=True)
    if outcome.returncode in (2, 4):
        pytest.skip("this curl has no HTTP/2")
    assert json.loads(outcome.stdout)["choices"][0]["text"] == " word word"


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_body_is_decoded_within_the_limits(gateway, encoding):
    compress = COMPRESS[encoding]
    status, _, answer = post(gateway, compress(BODY + b" " * 600_000), encoding.upper())
    assert (status, answer["choices"][0]["text"]) == (200, " word word")
    for huge, said in ((b" " * (33 << 20), "32 MiB"), (b"[" * (2 << 20), "commas and brackets")):
        status, _, answer = post(gateway, compress(huge), encoding)
        assert status == 413 and said in answer["error"]["message"]
    for damaged in (BODY, compress(BODY) + b"more bytes"):
        status, _, answer = post(gateway, damaged, encoding)
        assert status == 400 and f"not valid {encoding}" in answer["error"]["message"]
    assert post(gateway, compress(BODY)[:20], encoding)[0] == 400


def test_another_encoding_is_named(gateway):
    status, headers, answer = post(gateway, BODY, "br")
    assert (status, headers["accept-encoding"]) == (415, "gzip, deflate, zstd") and "'br'" in answer["error"]["message"]


def test_a_byte_order_mark_is_skipped(gateway):
    assert post(gateway, b"\xef\xbb\xbf" + BODY, "identity")[0] == 200


def test_http_1_0_gets_a_stream_without_chunks(gateway):
    body = BODY[:-1] + b', "stream": true}'
    answer = exchange(gateway, b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    head, _, events = answer.partition(b"\r\n\r\n")
    assert b"chunked" not in head and re.fullmatch(rb"(data: \{.*\}\n\n){2}data: \[DONE\]\n\n", events)


def test_errors_have_the_words_that_clients_look_for(rig):
    """LiteLLM, for one, picks its exception by them."""
    long = [{"role": "user", "content": "a " * CONTEXT}]
    for route, body in (
        ("chat/completions", {"messages": long}),
        ("chat/completions", {"messages": HI, "max_tokens": CONTEXT}),
        ("completions", {"prompt": "a" * 200 * CONTEXT}),
        ("responses", {"input": long}),
    ):
        message = rig.post(f"/v1/{route}", body)[1]["error"]["message"]
        assert message.startswith(f"This model's maximum context length is {CONTEXT} tokens.")
    assert rig.post("/v1/completions", {}, "wrong")[1]["error"]["message"].startswith("Incorrect API key provided")


ROUTES = {
    "completions": ({"prompt": "a"}, b": keep-alive\n\n"),
    "chat/completions": ({"messages": HI}, b": keep-alive\n\n"),
    "responses": ({"input": HI}, b"event: response.in_progress\n"),
    "messages": ({"messages": HI}, b"event: ping\n"),
}


async def open_stream(port, route):
    body = json.dumps(ROUTES[route][0] | {"stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /v1/%b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (route.encode(), len(body), body))
    for _ in range(3):
        await reader.readuntil(ROUTES[route][1])
    return reader, writer


def read_with_official_clients(port):
    url = f"http://127.0.0.1:{port}"
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client,
        anthropic.Anthropic(base_url=url, api_key="k") as other,
    ):
        with client.chat.completions.stream(model=MODEL, messages=HI) as stream:
            yield stream.get_final_completion().choices[0].message.content
        with client.responses.stream(model=MODEL, input=HI) as stream:
            yield stream.get_final_response().output_text
        with other.messages.stream(model=MODEL, messages=HI, max_tokens=9) as stream:
            yield stream.get_final_text()


def test_a_silent_stream_is_kept_alive_in_each_apis_form(monkeypatch, encode):
    async def scenario():
        async with gateway_in_process(worker) as gateway, http_server(gateway) as port:
            for route in ROUTES:  # the worker holds the job, and sends nothing
                worker.script = []
                reader, writer = await open_stream(port, route)
                worker.script = [*encode("one"), END_TOKEN]
                assert b'"one"' in await reader.read()
                writer.close()

            # A request that is not yet accepted, as while there is no decode worker, gets them too.
            generate, keep_alives, outcome = gateway.generate, [], []

            def send(stream, events, send=EventStream.send):
                send(stream, events)
                keep_alives.append(events)

            @asynccontextmanager
            async def held(params):
                keep_alives.clear()
                await asyncio.to_thread(wait_for, lambda: len(keep_alives) >= 3)
                if outcome:
                    raise outcome[0]
                async with generate(params) as request:
                    yield request

            monkeypatch.setattr(EventStream, "send", send)
            monkeypatch.setattr(gateway, "generate", held)
            assert await asyncio.to_thread(list, read_with_official_clients(port)) == ["one"] * 3
            outcome.append(RequestError("no decode worker", Code.UNAVAILABLE))
            reader, writer = await open_stream(port, "messages")
            assert b"overloaded_error" in await reader.read()
            writer.close()

    monkeypatch.setattr("splitfire.services.gateway.api.sse.KEEP_ALIVE_S", 0.01)
    with FakeWorker() as worker:
        asyncio.run(scenario())
