"""Who gets in, what they can learn, and what is written down."""

import importlib
import json
import os
import pkgutil
import socket
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

import splitfire.v1
from splitfire.config import Security
from splitfire.kv.client import arena
from splitfire.process import credentials
from splitfire.rpc.channels import PROTOCOL_METADATA
from splitfire.v1 import gateway_pb2, gateway_pb2_grpc, kvstore_pb2, kvstore_pb2_grpc
from support.cli import invoke
from support.http_api import routes
from support.processes import title_of
from support.stack import COMMAND, connect, wait_for

ROUTES = {path: method for method, path in routes() if method != "DELETE"}
OPEN_ROUTES = {"/health", "/ping", "/v1/health", "/metrics"}
CONTRACTS = [
    importlib.import_module(f"splitfire.v1.{module.name}")
    for module in pkgutil.iter_modules(splitfire.v1.__path__)
    if module.name.endswith("_pb2")
]
METHODS = [
    f"/{service.full_name}/{method.name}"
    for contract in (*CONTRACTS, reflection_pb2)
    for service in contract.DESCRIPTOR.services_by_name.values()
    for method in service.methods
] + ["/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]


def bearer(secret):
    return [("authorization", f"Bearer {secret}")] if secret else []


def code_of(channel, method, secret):
    call = channel.stream_stream(method)(iter([b""]), metadata=[*bearer(secret), *PROTOCOL_METADATA], timeout=60)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return call.code()


def test_every_route_but_health_and_metrics_needs_a_key(secured):
    assert set(ROUTES) > OPEN_ROUTES | {"/status", "/v1/completions"}
    for path, method in (ROUTES | {"/unknown": "GET", "/v1/models/health": "GET", "/health/../status": "GET"}).items():
        body = {} if method == "POST" else None
        if path == "/reset_prefix_cache":  # an operator's route
            secrets = (None, "wrong", secured.keys[0], secured.token)
            assert [secured.fetch(path, body, secret)[0] for secret in secrets] == [401, 401, 403, 200]
            assert secured.fetch(path + "%0A", body, secured.keys[0])[0] == 404
            continue
        for key in (None, "wrong", secured.keys[0][:-1], secured.keys[0] + "a", "\xe9", secured.token):
            assert secured.fetch(path, body, key)[0] == (200 if path in OPEN_ROUTES else 401), (path, key)
        for key in secured.keys:
            assert secured.fetch(path, body, key)[0] in (200, 400, 404)


def test_every_rpc_but_health_needs_its_own_kind_of_credential(secured):
    served = set()
    for service in secured.status()["services"]:
        right, other = (secured.keys[0], secured.token)[:: 1 if service["role"] == "gateway" else -1]
        with secured.channel(service["address"], certified=True) as channel:
            for method in METHODS:
                for secret in (None, "wrong", other):
                    assert code_of(channel, method, secret) == grpc.StatusCode.UNAUTHENTICATED, (service, method)
                code = code_of(channel, method, right)
                assert code != grpc.StatusCode.UNAUTHENTICATED
                served |= {method} if code != grpc.StatusCode.UNIMPLEMENTED else set()
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
            assert health.status == health.SERVING
    assert served == set(METHODS) > {"/splitfire.v1.WorkerService/Run", "/splitfire.v1.KvStoreService/Get"}


def test_a_plain_serve_makes_a_token_and_shows_it_nowhere(stack):
    for service in stack.status()["services"][1:]:
        with grpc.insecure_channel(service["address"]) as channel:
            assert code_of(channel, "/splitfire.v1.StatusService/GetStatus", None) == grpc.StatusCode.UNAUTHENTICATED
        process = psutil.Process(service["pid"])
        assert title_of(process) == f"splitfire {service['role']}"
        assert not [name for name in process.environ() if "CLUSTER_TOKEN" in name]


def test_a_stranger_is_refused_before_sending_a_body(secured):
    with connect(secured.url, secured.authority.context()) as link:
        link.request("POST", "/v1/completions", headers={"content-length": "1000"})
        response = link.getresponse()
        assert (response.status, response.getheader("www-authenticate")) == (401, "Bearer")


def test_openai_and_anthropic_style_clients(secured):
    def client(key):
        http = openai.DefaultHttpxClient(verify=secured.authority.context())
        return openai.OpenAI(base_url=f"{secured.url}/v1", api_key=key, http_client=http, max_retries=0)

    assert client(secured.keys[1]).models.list().data[0].id == secured.model
    with pytest.raises(openai.AuthenticationError) as refusal:
        client("wrong").models.list()
    assert (refusal.value.code, refusal.value.type) == ("invalid_api_key", "invalid_request_error")
    assert secured.fetch("/v1/models", key=None, **{"x-api-key": secured.keys[2]})[0] == 200
    assert secured.fetch("/v1/models", key=None, authorization=f"bearer  {secured.keys[2]}")[0] == 200
    assert secured.fetch("/v1/models", key=None, authorization=f"Basic {secured.keys[2]}")[0] == 401


def test_chat_and_bench_send_a_key_over_tls(secured):
    env = os.environ | {"SSL_CERT_FILE": secured.authority.path, "SPLITFIRE_API_KEY": " ".join(secured.keys)}
    chat = ["chat", "--tls", "--max-tokens=2", f"--grpc-port={secured.grpc_address.rpartition(':')[2]}"]
    bench = ["bench", f"--url={secured.url}", "--requests=1", "--prompt-tokens=4", "--output-tokens=2"]
    for arguments in (chat, bench):
        outcome = subprocess.run([*COMMAND, *arguments], input="Hi\n", env=env, capture_output=True, text=True)
        assert outcome.returncode == 0 and outcome.stdout.strip(), outcome.stderr
    assert "--api-key" in invoke(*chat, "--api-key=wrong", env=env).error()
    assert "TLS handshake" in invoke(*chat).error()


def test_a_tenant_finds_only_its_own_prompts_cached_through_either_api(secured):
    prompt = list(range(1000, 1070))

    def cached_over_http(key):
        return secured.complete(prompt, key)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def cached_over_grpc(key):
        request = gateway_pb2.GenerateRequest(token_ids=prompt, sampling={"max_tokens": 2})
        with secured.channel() as channel:
            *_, last = gateway_pb2_grpc.GatewayServiceStub(channel).Generate(request, metadata=bearer(key), timeout=60)
        return last.usage.cached_tokens

    first, second, third = secured.keys
    assert cached_over_http(first) == 0
    assert cached_over_grpc(first) >= 64
    assert cached_over_http(second) == cached_over_grpc(third) == 0
    assert cached_over_http(third) >= 64


@pytest.mark.parametrize(
    ("route", "limit", "cached"),
    [
        ("/v1/responses", "max_output_tokens", lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        ("/v1/messages", "max_tokens", lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_nor_does_a_session_or_another_api_cross_tenants(secured, route, limit, cached):
    turns = [{"role": "user", "content": f"{route} " * 8}]
    body = {"input": turns} if route == "/v1/responses" else {"messages": turns, "cache_control": {"type": "ephemeral"}}
    body[limit] = 2
    answers = [secured.fetch(route, body, secured.keys[at], **{"x-session-affinity": "same"}) for at in (0, 0, 1)]
    assert [bool(cached(json.loads(answer)["usage"])) for _, answer in answers] == [False, True, False]


def test_services_refuse_plain_text_and_callers_without_a_certificate(secured):
    check = "/grpc.health.v1.Health/Check"
    for service in secured.status()["services"]:
        with grpc.insecure_channel(service["address"]) as plain, secured.channel(service["address"]) as anonymous:
            assert code_of(plain, check, None) == grpc.StatusCode.UNAVAILABLE
            expected = grpc.StatusCode.OK if service["role"] == "gateway" else grpc.StatusCode.UNAVAILABLE
            assert code_of(anonymous, check, None) == expected
    with connect(secured.url, ssl.create_default_context()) as link, pytest.raises(ssl.SSLCertVerificationError):
        link.connect()


def test_shared_memory_needs_the_token(secured, monkeypatch):
    with secured.channel(secured.service("kvstore")["address"], certified=True) as channel:
        stub = kvstore_pb2_grpc.KvStoreServiceStub(channel)
        metadata = [*bearer(secured.token), *PROTOCOL_METADATA]
        arena_id = stub.GetArena(kvstore_pb2.GetArenaRequest(), metadata=metadata, timeout=60).arena_id
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(arena.socket_address(arena_id))  # it must not hold the others up
        for secret in (None, secured.keys[0]):
            monkeypatch.setattr(credentials, "_security", Security(secret))
            with pytest.raises(ConnectionError, match="no descriptor"):
                arena.attach(arena_id, 60)
        monkeypatch.setattr(credentials, "_security", Security(secured.token))
        assert arena.attach(arena_id, 60).id == arena_id


def test_all_listens_on_loopback_and_the_cache_is_private(secured):
    processes = psutil.Process(secured.process.pid).children(recursive=True)
    listeners = [link.laddr for each in processes for link in each.net_connections() if link.status == "LISTEN"]
    ports = {int(service["address"].rpartition(":")[2]) for service in secured.status()["services"]}
    assert {place.port for place in listeners} >= ports | {urlsplit(secured.url).port}
    assert {place.ip.removeprefix("::ffff:") for place in listeners} == {"127.0.0.1"}
    entries = list(Path(os.environ["SPLITFIRE_CACHE_DIR"]).iterdir())
    assert entries and not [entry for entry in entries if entry.stat().st_mode & 0o077]


def test_prompts_and_keys_are_written_nowhere(secured, collector):
    text, chat = "MARKED prompt " * 20, "/v1/chat/completions"
    tool = {"name": "MARKED", "description": text}
    calls = [
        ("/v1/responses", {"input": text, "max_output_tokens": 2, "instructions": "MARKED"}, 200),
        ("/v1/messages", {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "system": "MARKED"}, 200),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}, 200),
        ("/v1/completions", {"prompt": text, "max_tokens": 2, "guided_choice": ["MARKED"], "echo": True}, 200),
        ("/v1/completions", {"prompt": text, "guided_json": {"type": "MARKED"}}, 400),
        (chat, {"messages": [{"role": "user", "content": text}], "tools": [{"type": "MARKED", "function": tool}]}, 400),
        ("/v1/completions", {"prompt": text, "max_tokens": 2, "stop": "MARKED", "cache_salt": "MARKED"}, 200),
        (chat, {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "user": "MARKED"}, 200),
        ("/tokenize", {"prompt": text}, 200),
        ("/v1/completions", {"prompt": text * 100}, 400),
        ("/v1/completions", {"prompt": text, "model": "MARKED"}, 404),
        ("/v1/completions", {"prompt": text, "logit_bias": {"MARKED": "MARKED"}}, 400),
        (chat, {"messages": [{"role": "MARKED", "content": [{"type": "MARKED"}]}]}, 400),
        ("/MARKED", {"prompt": text}, 404),
    ]
    assert [secured.fetch(path, body)[0] for path, body, _ in calls] == [status for _, _, status in calls]
    assert secured.fetch("/v1/completions", {"prompt": text}, "MARKED-wrong")[0] == 401
    request = gateway_pb2.GenerateRequest(prompt=text, model="MARKED")
    with secured.channel() as channel:
        for key in (secured.keys[0], "MARKED-wrong"):
            with pytest.raises(grpc.RpcError):
                list(gateway_pb2_grpc.GatewayServiceStub(channel).Generate(request, metadata=bearer(key), timeout=60))
    secured.complete("last", traceparent=f"00-{'e' * 32}-{'e' * 16}-01", **{"x-session-affinity": "MARKED"})
    wait_for(lambda: len({span.service for span in collector.spans("e" * 32)}) > 1)

    assert "request failed" in secured.log() and "refused a call" in secured.log()
    exported = b"".join(export.SerializeToString() for export in list(collector.exports))
    for written in (
        secured.log().encode(),
        exported,
        secured.fetch("/metrics")[1],
        json.dumps(secured.status()).encode(),
    ):
        assert b"MARKED" not in written
