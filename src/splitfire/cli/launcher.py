"""Checks that a stack can run here, starts all of its services at once, and stays until it ends."""

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from splitfire import host
from splitfire.cli.assignment import Workers, assign_gpus
from splitfire.cli.credentials import forget_secrets
from splitfire.cli.memory import check_memory
from splitfire.cli.ports import reserve_port
from splitfire.cli.readiness import announce, wait_until_ready
from splitfire.cli.supervisor import Supervisor
from splitfire.config import LOOPBACK, SPECULATE_OFF, Device, GatewayConfig, StoreConfig
from splitfire.devices import settle_device
from splitfire.errors import ConfigError
from splitfire.spec.families import read_spec
from splitfire.spec.model import ModelSpec
from splitfire.spec.source import resolve_model
from splitfire.spec.stages import cut_model
from splitfire.text.draft_check import check_draft_model

MAX_WORKERS = 64  # the seats on the core board
CORE_BOARD_BYTES = 4096


@dataclass(frozen=True)
class StackConfig:
    """The launcher fills in the model's folder and the inner addresses."""

    gateway: GatewayConfig
    workers: Workers
    store: StoreConfig
    prefill_asked_for: bool = True  # False: it is left out where GPUs are scarce


def launch(stack: StackConfig) -> None:
    """Returns after SIGINT or SIGTERM, and raises if a service fails to start. Either way, no child is left."""
    ranks = sum(worker.shape.ranks for _, worker in stack.workers)
    if ranks > MAX_WORKERS:
        raise ConfigError(
            f"--prefill-workers and --decode-workers add up to {ranks} ranks, and the most is {MAX_WORKERS}"
        )
    forget_secrets()
    with ExitStack() as held:
        gateway = _reserve_public_ports(held, stack.gateway)
        spec = read_spec(described := resolve_model(gateway.model, gateway.revision, weights=False))  # a short download
        for shape in {worker.shape for _, worker in stack.workers}:
            cut_model(spec, shape)
        stack = replace(stack, workers=_with_draft_folder(_placed(spec, stack), described))
        folder = resolve_model(gateway.model, gateway.revision).absolute()
        check_memory(folder, [worker for _, worker in stack.workers], stack.store)

        supervisor = held.enter_context(Supervisor())
        _start_services(held, supervisor, replace(stack, gateway=gateway), folder)
        if wait_until_ready(supervisor, gateway):
            announce(gateway)
            supervisor.serve(gateway.drain_timeout_s)


def _with_draft_folder(workers: Workers, target: Path) -> Workers:
    """A draft model is fetched once, for all decode workers."""
    if not (draft_model := workers[-1][1].draft_model):
        return workers
    check_draft_model(draft_model, target)
    folder = str(resolve_model(draft_model).absolute())
    return tuple(
        (role, replace(worker, speculate=folder if role == "decode" else SPECULATE_OFF)) for role, worker in workers
    )


def _placed(spec: ModelSpec, stack: StackConfig) -> Workers:
    settled, note = settle_device(stack.workers[0][1])
    workers = tuple(
        (role, replace(each, device=settled.device, kernels=settled.kernels)) for role, each in stack.workers
    )
    if settled.device is Device.CUDA:
        workers, note = assign_gpus(spec, workers, stack.prefill_asked_for)
    if note:
        print(note, file=sys.stderr)
    return workers


def _reserve_public_ports(held: ExitStack, gateway: GatewayConfig) -> GatewayConfig:
    if gateway.port == gateway.grpc_port != 0:
        raise ConfigError(f"--port and --grpc-port are both {gateway.port}, and must differ")
    address = gateway.host.strip("[]")
    return replace(
        gateway,
        host=address,
        port=reserve_port(held, address, gateway.port, "--port"),
        grpc_port=reserve_port(held, address, gateway.grpc_port, "--grpc-port"),
    )


def _start_services(held: ExitStack, supervisor: Supervisor, stack: StackConfig, folder: Path) -> None:
    numbers = range(1, stack.store.host_stores + 1)
    stores = [replace(stack.store, number=number, port=reserve_port(held, LOOPBACK)) for number in numbers]
    kvstore = tuple(f"{LOOPBACK}:{store.port}" for store in stores)
    workers = [(role, replace(worker, port=reserve_port(held, LOOPBACK))) for role, worker in stack.workers]
    prefill, decode = (
        tuple(f"{LOOPBACK}:{worker.port}" for role, worker in workers if role == wanted)
        for wanted in ("prefill", "decode")
    )
    board_fd = host.anonymous_memory(CORE_BOARD_BYTES, "splitfire-cores")
    held.callback(os.close, board_fd)

    # The gateway goes first, since its imports take longest.
    gateway = replace(stack.gateway, model=str(folder), revision=None, prefill=prefill, decode=decode, kvstore=kvstore)
    supervisor.start("gateway", gateway)
    seat = 0
    for role, worker in workers:
        worker = replace(worker, model=str(folder), kvstore=kvstore, host_workers=len(workers))
        supervisor.start(role, replace(worker, core_board_fd=board_fd, core_board_seat=seat), [board_fd])
        seat += worker.shape.ranks
    for store in stores:
        supervisor.start("kvstore", store)
