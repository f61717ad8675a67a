"""What a caller can cost a gateway, with or without a key."""

import json
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support import floods
from support.balancer import throttled
from support.certificates import Authority, tls_flags
from support.cluster import FULL
from support.fake_worker import FakeWorker, gateway_for
from support.floods import GENERATE, MB, WATCH, head_of, peak_mb, resident_mb, socket_to, status_on
from support.stack import fetch, wait_for

KEY = "key"
SIGNED = [("authorization", f"Bearer {KEY}")]
SMALL = GenerateRequest(token_ids=[5], sampling={"max_tokens": 1})

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the gateway's memory from /proc")


@pytest.fixture(scope="module")
def _keyed():
    """Its hard limit on open files is as low as the usual soft one."""
    flags = ("--api-key", KEY)
    with FakeWorker() as worker, gateway_for(worker, flags=flags, under=("prlimit", "--nofile=512:1024")) as gateway:
        worker.script = [5] * 8000
        yield gateway, worker


@pytest.fixture
def keyed(_keyed):
    """Afterwards, it still serves, has logged no traceback, and has given the memory back."""
    gateway, _ = _keyed
    gateway.calm_mb = resident_mb(gateway.process.pid)
    peak_mb(gateway.process.pid)
    yield gateway
    assert complete(gateway) == 200
    wait_for(lambda: resident_mb(gateway.process.pid) < gateway.calm_mb + 64)
    assert "Traceback" not in gateway.log()


def complete(gateway):
    return fetch(f"{gateway.url}/v1/completions", {"prompt": [5], "max_tokens": 1}, SIGNED)[0]


def growth_mb(gateway):
    return peak_mb(gateway.process.pid) - gateway.calm_mb


def rejected(gateway):
    return json.loads(fetch(f"{gateway.url}/status", headers=SIGNED)[1])["services"][0]["rejected_requests"]


def answer_to(gateway, request):
    with socket_to(gateway.url) as link:
        link.sendall(request)
        return link.makefile("rb").read().decode()


def test_health_takes_only_small_messages(keyed):
    assert floods.huge_health_watches(keyed) == {"RESOURCE_EXHAUSTED": 17}
    assert growth_mb(keyed) < 300


def test_health_takes_few_watches_and_answers_beside_stalled_calls(keyed):
    with grpc.insecure_channel(keyed.grpc_address) as channel, ExitStack() as held:
        watches = [HealthStub(channel).Watch(HealthCheckRequest()) for _ in range(16)]
        assert all(next(watch).status == 1 for watch in watches)
        with pytest.raises(grpc.RpcError, match="16 on a connection"):
            next(HealthStub(channel).Watch(HealthCheckRequest()))
        silence = held.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        held.callback(silence.stdin.close)
        stalled = [
            channel.stream_stream(method)(iter(silence.stdout.readline, b""), metadata=metadata)
            for method, metadata in [(WATCH, []), (GENERATE, SIGNED)] * 20
        ]
        assert HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == 1
        assert len(list(GatewayServiceStub(channel).Generate(SMALL, metadata=SIGNED, timeout=30))) == 1
        assert any(call.done() and "large or slow messages" in call.details() for call in stalled)


def test_a_request_of_empty_messages_is_refused_unparsed(keyed):
    assert floods.empty_messages(keyed, KEY) == {"RESOURCE_EXHAUSTED": 1}
    ids = GenerateRequest(token_ids=[1] * 1_000_000).SerializeToString() * 30
    assert floods.calls(keyed, GENERATE, ids, 1, 1, KEY) == {"RESOURCE_EXHAUSTED": 1}
    assert growth_mb(keyed) < 200


def test_refused_prompts_are_not_kept(keyed):
    count = 60 if FULL else 12
    assert floods.huge_prompts(keyed, KEY, count) == {"INVALID_ARGUMENT": count}
    assert growth_mb(keyed) < 300


@pytest.mark.parametrize("method", [GENERATE, WATCH, "/splitfire.v1.StatusService/GetStatus"])
@pytest.mark.parametrize("message", [b"\xff\xff\xff", b"\x0a\x05a", b"\x0f"])
def test_malformed_protobuf_is_an_invalid_argument(keyed, method, message):
    assert floods.calls(keyed, method, message, 1, 1, KEY) == {"INVALID_ARGUMENT": 1}


def test_thousands_of_calls_are_served_or_refused_and_counted(keyed):
    before = rejected(keyed)
    answers = floods.calls(keyed, GENERATE, SMALL.SerializeToString(), 3000, 3000, KEY)
    assert set(answers) <= {"OK", "RESOURCE_EXHAUSTED"}
    assert rejected(keyed) - before == answers["RESOURCE_EXHAUSTED"]


def test_a_huge_header_is_refused(keyed):
    assert floods.huge_headers(keyed) == {431: 1}
    assert growth_mb(keyed) < 20


CHUNKED = b"POST /tokenize HTTP/1.1\r\nx-api-key: key\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("request_bytes", "status", "said"),
    [
        (b"GET /health HTTP/1.1\r\nConnection: close\r\nCookie: " + b"a" * 60_000 + b"\r\n\r\n", 200, "ok"),
        (b"GET /health?" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", 431, "64 KiB"),
        (b"GET /health HTTP/1.1\r\nConnection: close\r\n" + b"a: b\r\n" * 300 + b"\r\n", 431, "256 headers"),
        (CHUNKED + b"1\r\n \r\n0\r\nTrailer: " + b"a" * 140_000 + b"\r\n\r\n", 431, "64 KiB"),
        (CHUNKED + b"1\r\n \r\n" * 20_000, 413, "16384 pieces"),
        (b"\x16\x03\x01 hello", 400, "not valid HTTP"),
    ],
    ids=["large cookie", "URL", "many headers", "trailer", "tiny chunks", "garbage"],
)
def test_a_limit_on_the_protocol_is_named(keyed, request_bytes, status, said):
    answer = answer_to(keyed, request_bytes)
    assert answer.startswith(f"HTTP/1.1 {status} ") and said in answer


def test_pipelining_is_bounded(keyed):
    request, last = b"GET /health HTTP/1.1\r\n\r\n", b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert answer_to(keyed, request * 9 + last).count("200 OK") == 10
    assert answer_to(keyed, request * 999 + last).count("200 OK") < 100


def test_few_connections_hold_large_unfinished_headers(keyed):
    with ExitStack() as held:
        links = floods.idle_connections(keyed.url, held, 300)
        for link in links:
            link.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 60_000)
        poller = select.poll()
        for link in links:
            poller.register(link, select.POLLIN)
        wait_for(lambda: len(poller.poll(0)) == 300 - 256)


@pytest.mark.parametrize("port", ["url", "grpc_address"])
def test_idle_connections_shut_nobody_out(keyed, _keyed, port):
    _, worker = _keyed
    with grpc.insecure_channel(keyed.grpc_address) as channel, ExitStack() as held:
        script, worker.script = worker.script, [5]
        held.callback(setattr, worker, "script", script)
        stream = GatewayServiceStub(channel).Generate(GenerateRequest(token_ids=[5]), metadata=SIGNED)
        next(stream)
        floods.idle_connections(getattr(keyed, port), held)
        with socket_to(keyed.url) as probe:
            probe.settimeout(9)
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert status_on(probe) == 200
        assert floods.calls(keyed, GENERATE, SMALL.SerializeToString(), 1, 1, KEY) == {"OK": 1}
        worker.script = script
        assert next(stream).token_ids == [5]


@pytest.mark.parametrize("port", ["url", "grpc_address"])
def test_unfinished_tls_handshakes_shut_nobody_out(tmp_path, port):
    authority = Authority(tmp_path)
    options = {"flags": tls_flags(authority.issue(mutual=False)), "under": ("prlimit", "--nofile=1024"), "wait": False}
    with FakeWorker() as worker, gateway_for(worker, **options) as gateway, ExitStack() as held:
        floods.idle_connections(getattr(gateway, port), held)
        with authority.context().wrap_socket(socket_to(gateway.url), server_hostname="127.0.0.1") as link:
            link.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            assert status_on(link) == 200
        assert psutil.Process(gateway.process.pid).num_fds() < 1000 and "Traceback" not in gateway.log()


def test_an_idle_connection_keeps_nothing_of_its_last_request(keyed):
    request = b"GET /health?%s HTTP/1.1\r\nContent-Length: 100000\r\n\r\n%s" % (b"a" * 60_000, b" " * 100_000)
    with ExitStack() as held:
        for link in floods.idle_connections(keyed.url, held, 350):
            link.sendall(request)
            assert status_on(link) == 200
        assert growth_mb(keyed) < 15


@pytest.mark.full
def test_large_prompts_that_arrive_slowly_are_all_served(keyed):
    request = GenerateRequest(token_ids=[5], sampling={"max_tokens": 1}, cache_salt="s" * 400_000).SerializeToString()
    with throttled(keyed.grpc_address, bytes_per_s=3 * MB) as address:
        assert floods.calls(SimpleNamespace(grpc_address=address), GENERATE, request, 24, 24, KEY) == {"OK": 24}


@pytest.mark.full
def test_unfinished_grpc_messages_share_the_budget(keyed):
    request = GenerateRequest(prompt="a" * 30 * MB).SerializeToString()
    with throttled(keyed.grpc_address, bytes_per_s=200 * MB) as address:
        answers = floods.calls(SimpleNamespace(grpc_address=address), GENERATE, request, 16, 16, KEY)
    assert set(answers) <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"} and growth_mb(keyed) < 350


def test_a_hang_up_ends_a_request_that_another_is_pipelined_behind(keyed, _keyed):
    _, worker = _keyed
    body = b'{"prompt": [5], "stream": true, "max_tokens": 8100}'
    with socket_to(keyed.url) as link:
        link.sendall(head_of("/v1/completions", len(body), KEY) + body + b"GET /health HTTP/1.1\r\n\r\n")
        assert status_on(link) == 200
    wait_for(lambda: not worker.running)


def test_http_1_0_gets_a_large_response_without_chunks(keyed):
    body = b'{"prompt": [5], "max_tokens": 1000, "logprobs": 20}'
    answer = answer_to(keyed, head_of("/v1/completions", len(body), KEY).replace(b"1.1", b"1.0") + body)
    assert len(answer) > 300_000 and json.loads(answer.partition("\r\n\r\n")[2])["usage"]["completion_tokens"] == 1000


def test_the_soft_limit_on_files_is_raised(keyed):
    with open(f"/proc/{keyed.process.pid}/limits") as limits:  # noqa: PTH123
        assert [line.split()[3] for line in limits if "open files" in line] == ["1024"]


@pytest.mark.parametrize(("count", "size_bytes", "limit"), [(30 if FULL else 12, 31 * MB, 128), (320, MB, 256)])
def test_unfinished_bodies_share_a_budget(keyed, count, size_bytes, limit):
    before = rejected(keyed)
    with ExitStack() as held:
        links = floods.unfinished_bodies(keyed, held, KEY, count, size_bytes)
        wait_for(lambda: rejected(keyed) - before >= count - (limit << 20) // size_bytes, 10)
        assert growth_mb(keyed) < 1.75 * limit  # a growing buffer has room to spare, and leaves gaps behind
        assert complete(keyed) == 200
        answers = b"".join(link.recv(4096) for link in select.select(links[-200:], [], [], 0)[0])
        assert b" 429 " in answers and f"{limit} MiB".encode() in answers


@pytest.mark.full
def test_a_request_has_a_deadline_to_arrive(keyed):
    with ExitStack() as held, grpc.insecure_channel(keyed.grpc_address) as channel:
        silent, blank, head, body = floods.idle_connections(keyed.url, held, 4)
        [silent_grpc] = floods.idle_connections(keyed.grpc_address, held, 1)
        blank.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert status_on(blank) == 200
        time.sleep(0.5)
        blank.sendall(b"\r\n")
        head.sendall(b"GET /health HTTP/1.1\r\nHost: ")
        body.sendall(head_of("/v1/completions", 100, KEY))
        late = channel.stream_stream(GENERATE)((time.sleep(70) or b"" for _ in range(1)), metadata=SIGNED)
        for _ in range(11):  # a trickle does not renew the deadline
            time.sleep(5)
            body.sendall(b" ")
        answers = [link.makefile("rb").read() for link in (silent, blank, head, body, silent_grpc)]
        assert answers[0] == b"" and b"408" in answers[1]
        assert b"headers did not arrive within 30 s" in answers[2] and b"body did not arrive within 60 s" in answers[3]
        assert "did not arrive within 60 s" in late.details()


PAUSING_CLIENT = """
import os, signal, sys, grpc
from splitfire.v1 import gateway_pb2, gateway_pb2_grpc
stub = gateway_pb2_grpc.GatewayServiceStub(grpc.insecure_channel(sys.argv[1]))
request = gateway_pb2.GenerateRequest(token_ids=[5], sampling={"max_tokens": 8000, "logprobs": 20})
stream = stub.Generate(request, metadata=[("x-api-key", "key")])
next(stream)
os.kill(os.getpid(), signal.SIGSTOP)
print(1 + len(list(stream)))
"""


@pytest.mark.full
def test_a_grpc_client_may_pause_for_most_of_a_minute(keyed):
    with subprocess.Popen([sys.executable, "-c", PAUSING_CLIENT, keyed.grpc_address], stdout=subprocess.PIPE) as client:
        wait_for(lambda: psutil.Process(client.pid).status() == "stopped")
        time.sleep(50)
        client.send_signal(signal.SIGCONT)
        assert client.communicate()[0] == b"8000\n"
