"""Runs services for the launcher, which starts this as `python -m splitfire.launcher.child ROLE...`.

A child takes its whole config from standard input, and parses no flag or variable: those meant for `serve` cannot reach
it, and it imports only its own roles' code. It does that first, while the launcher is still finding the model.
"""

import dataclasses
import gc
import importlib
import json
import os
import struct
import sys
import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from splitfire.config import GatewayConfig, StoreConfig, WorkerConfig, config_from_json
from splitfire.errors import SplitfireError
from splitfire.host import exit_with_parent
from splitfire.process import heartbeat
from splitfire.process.credentials import forget_secrets
from splitfire.telemetry.streams import guard_streams

ServiceConfig = GatewayConfig | WorkerConfig | StoreConfig

PID = struct.Struct("<i")  # the first bytes in the pipe of a service that was forked

_CONFIGS: dict[str, type[ServiceConfig]] = {
    "gateway": GatewayConfig,
    "prefill": WorkerConfig,
    "decode": WorkerConfig,
    "kvstore": StoreConfig,
}


def run_role(role: str, config: ServiceConfig) -> None:
    forget_secrets()
    _import(f"splitfire.services.{role}.main").run(config)


def import_roles(roles: Sequence[str]) -> None:
    """Imports their code. A fork may follow, so no module may start a thread, open a file or a GPU, or draw an id."""
    for role in roles:
        _import(f"splitfire.services.{role}.main")
        if _CONFIGS[role] is WorkerConfig:
            _import("splitfire.engine.runner")
        if _CONFIGS[role] is not StoreConfig:
            _import("splitfire.models.families").decoder_families()


def _import(module: str) -> ModuleType:
    gc.disable()  # imports make no garbage, and looking for it would take a quarter of their time
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def encode_start_message(services: Sequence[tuple[str, ServiceConfig, int]], inherited_fds: Sequence[int]) -> bytes:
    """Returns what a child reads from standard input. Each service has a role, a config and a pipe for its reports."""
    listed = [{"role": role, "config": dataclasses.asdict(config), "report_fd": fd} for role, config, fd in services]
    return json.dumps({"services": listed, "inherited_fds": inherited_fds, "parent": os.getpid()}).encode()


def decode_config(role: str, values: dict[str, Any]) -> ServiceConfig:
    return config_from_json(_CONFIGS[role], values)


def _fork(services: list[dict[str, Any]]) -> dict[str, Any]:
    """Forks a process for each service and exits. Each returns its own service, once the launcher has adopted it."""
    forker = os.getpid()
    for service in services:
        if not (pid := os.fork()):
            while os.getppid() == forker:
                time.sleep(0.001)
            return service
        os.write(service["report_fd"], PID.pack(pid))
    os._exit(0)


def _set_title(role: str) -> None:
    """Names the role in `ps`, where a forked process would show every role."""
    from setproctitle import setproctitle

    os.environ["SPT_NOENV"] = "1"  # leaves /proc/PID/environ as it is
    setproctitle(f"splitfire {role}")


def _main() -> None:
    if not (encoded := sys.stdin.buffer.read()):
        sys.exit(1)  # the launcher has died
    message = json.loads(encoded)
    service = _fork(message["services"]) if len(message["services"]) > 1 else message["services"][0]
    guard_streams()  # its threads would not survive a fork
    exit_with_parent(message["parent"])
    role, report_fd = service["role"], service["report_fd"]
    for fd in set(message["inherited_fds"]) - {report_fd, service["config"].get("core_board_fd")}:
        os.close(fd)
    _set_title(role)
    heartbeat.direct_to(report_fd)
    try:
        run_role(role, decode_config(role, service["config"]))
    except SplitfireError as error:
        # At the start, the launcher prints the first report only: every worker is likely to meet the same fault.
        os.write(report_fd, str(error).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    import_roles(sys.argv[1:])
    _main()
