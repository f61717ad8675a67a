"""Starts and stops the gateway."""

import asyncio
import gc
import os
import socket
from functools import partial

import structlog

from splitfire.config import GatewayConfig
from splitfire.rpc.channels import join_address
from splitfire.rpc.draining import drain
from splitfire.rpc.listening import listen
from splitfire.rpc.server import RpcServer, run_service
from splitfire.services.gateway.gateway import Gateway
from splitfire.services.gateway.grpc_door import SERVICE_NAME, GrpcDoor
from splitfire.services.gateway.http.door import HttpDoor
from splitfire.services.gateway.http.server import BACKLOG, HttpServer
from splitfire.v1.gateway_pb2_grpc import add_GatewayServiceServicer_to_server
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()


def run(config: GatewayConfig) -> None:
    # Texts are tokenised one at a time, so the library's thread pool would only take cores from the model.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with listen(config.host, config.port, BACKLOG) as listener:
        run_service("gateway", partial(_serve, config, listener), config.security)


async def _serve(config: GatewayConfig, listener: socket.socket, stopping: asyncio.Event) -> None:
    async def statuses() -> list[ServiceStatus]:
        services = await gateway.statuses()
        services[0].pid, services[0].address = os.getpid(), rpc.address
        return services

    rpc = RpcServer(config.host, config.grpc_port, statuses, api_keys=config.api_keys)
    gateway = Gateway(config)
    add_GatewayServiceServicer_to_server(GrpcDoor(gateway), rpc.server)
    await rpc.start(SERVICE_NAME)
    drained = asyncio.Event()
    http = HttpServer(HttpDoor(gateway, statuses, rpc.port, config.api_keys), drained)
    # What exists now lives as long as the process. Left in the collector's sight, it would lengthen each pause.
    gc.freeze()
    log.info("listening", http=join_address(config.host, listener.getsockname()[1]), grpc=rpc.address)
    async with asyncio.TaskGroup() as tasks:
        fleet = tasks.create_task(gateway.fleet.run(rpc.set_ready))
        tasks.create_task(http.serve([listener]))
        await stopping.wait()
        gateway.fleet.start_draining()
        await drain(lambda: gateway.requests, config.drain_timeout_s)
        gateway.fail_all()
        drained.set()
        fleet.cancel()
        await rpc.stop()
        await gateway.close()
