import asyncio
import os
import socket

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from structlog.testing import capture_logs

from splitfire.config import MIB
from splitfire.errors import Code, ConfigError, RequestError
from splitfire.rpc.channels import aio_channel, channel
from splitfire.rpc.server import RpcServer
from splitfire.v1 import status_pb2, status_pb2_grpc


async def status():
    return [status_pb2.ServiceStatus(role="first"), status_pb2.ServiceStatus(role="second", pid=7)]


def with_server(check, host="127.0.0.1", **handlers):
    async def main():
        server = RpcServer(host, 0, status)
        server.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", handlers)])
        await server.start("Test")
        try:
            async with aio_channel(server.address) as connection, asyncio.timeout(30):
                await check(server, connection)
        finally:
            await server.stop()

    asyncio.run(main())


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "[::1]"])
def test_status_health_and_reflection(host):
    if ":" in host and not has_ipv6():
        pytest.skip("no IPv6")

    async def check(server, connection):
        reply = await status_pb2_grpc.StatusServiceStub(connection).GetStatus(status_pb2.GetStatusRequest())
        assert reply.grpc_port == server.port
        assert [(each.pid, each.address) for each in reply.services] == [(os.getpid(), server.address), (7, "")]

        health, states = health_pb2_grpc.HealthStub(connection), health_pb2.HealthCheckResponse
        watch = health.Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == states.NOT_SERVING
        await server.set_ready(True)
        assert (await watch.read()).status == states.SERVING
        assert (await health.Check(health_pb2.HealthCheckRequest(service="Test"))).status == states.SERVING

        for version in ("v1", "v1alpha"):
            name, ask = f"grpc.reflection.{version}.ServerReflection", reflection_pb2.ServerReflectionRequest
            method = connection.stream_stream(
                f"/{name}/ServerReflectionInfo",
                ask.SerializeToString,
                reflection_pb2.ServerReflectionResponse.FromString,
            )
            listing, own = [each async for each in method([ask(list_services=""), ask(file_containing_symbol=name)])]
            listed = {each.name for each in listing.list_services_response.service}
            assert {"Test", "splitfire.v1.StatusService", name} < listed
            file = DescriptorPool().AddSerializedFile(own.file_descriptor_response.file_descriptor_proto[0])
            assert file.services_by_name["ServerReflection"].full_name == name

    with_server(check, host)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_in_use_is_one_clear_line(host, capfd):
    async def check(server, connection):
        with pytest.raises(ConfigError, match=f"^cannot listen on {host}:{server.port}: address already in use$"):
            RpcServer(host, server.port, status)

    with_server(check)
    assert capfd.readouterr().err == ""


def test_a_port_out_of_range_is_refused():
    with pytest.raises(ConfigError, match="0 to 65535"):
        RpcServer("127.0.0.1", 65536, status)


@pytest.mark.parametrize("address", ["", "localhost", "::1:80", "http://localhost:80", "localhost:0", "[::1]:65536"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        channel(address)


async def fail(request, context):
    if request == b"refuse":
        raise RequestError("too many", Code.RESOURCE_EXHAUSTED)
    if request == b"abort":
        await context.abort(grpc.StatusCode.DATA_LOSS, "as it was")
    raise KeyError("private")


async def fail_midway(request, context):
    yield b"first"
    await fail(request, context)


@pytest.mark.parametrize(
    ("asked", "code", "details", "logged"),
    [
        (b"refuse", grpc.StatusCode.RESOURCE_EXHAUSTED, "too many", []),
        (b"abort", grpc.StatusCode.DATA_LOSS, "as it was", []),
        (b"crash", grpc.StatusCode.INTERNAL, "internal error; the server's log has the cause", ["One", "Many"]),
    ],
)
def test_exceptions_become_statuses(asked, code, details, logged):
    async def check(server, connection):
        one = connection.unary_unary("/Test/One")(asked)
        assert (await one.code(), await one.details()) == (code, details)
        many = connection.unary_stream("/Test/Many")(asked)
        assert await many.read() == b"first"
        assert (await many.code(), await many.details()) == (code, details)
        assert await connection.unary_unary("/Test/None")(asked).code() == grpc.StatusCode.UNIMPLEMENTED

    with capture_logs() as lines:
        one, many = grpc.unary_unary_rpc_method_handler(fail), grpc.unary_stream_rpc_method_handler(fail_midway)
        with_server(check, One=one, Many=many)
    assert [line["method"] for line in lines] == [f"/Test/{name}" for name in logged]


def test_a_hang_up_ends_the_handler_and_logs_nothing(caplog):
    ended = asyncio.Queue()

    async def endless(request, context):
        try:
            while True:
                yield bytes(1000)
        finally:
            ended.put_nowait(True)

    async def check(server, connection):
        for _ in range(30):
            call = connection.unary_stream("/Test/Endless")(b"")
            await call.read()
            call.cancel()
            assert await ended.get()

    with capture_logs() as lines:
        with_server(check, Endless=grpc.unary_stream_rpc_method_handler(endless))
    assert (lines, caplog.text) == ([], "")


def test_large_messages_pass_and_a_proxy_is_ignored(monkeypatch):
    async def echo(request, context):
        return request

    async def check(server, connection):
        call = connection.unary_unary("/Test/Echo")
        assert len(await call(bytes(5 * MIB))) == 5 * MIB
        assert await call(bytes(33 * MIB)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        with_server(check, Echo=grpc.unary_unary_rpc_method_handler(echo))
