"""Runs one service. The launcher starts this as `python -m splitfire.launcher.child ROLE`.

A child takes its whole config from standard input, and parses no flag or variable: those meant for `serve` cannot reach
it, and it imports only its own service. It does that first, while the launcher is still finding the model.
"""

import dataclasses
import gc
import importlib
import json
import os
import sys
from types import ModuleType
from typing import Any

from splitfire.config import GatewayConfig, StoreConfig, WorkerConfig, config_from_json
from splitfire.errors import SplitfireError
from splitfire.host import exit_with_parent
from splitfire.process import heartbeat
from splitfire.process.credentials import forget_secrets
from splitfire.telemetry.streams import guard_streams

ServiceConfig = GatewayConfig | WorkerConfig | StoreConfig

_CONFIGS: dict[str, type[ServiceConfig]] = {
    "gateway": GatewayConfig,
    "prefill": WorkerConfig,
    "decode": WorkerConfig,
    "kvstore": StoreConfig,
}


def run_role(role: str, config: ServiceConfig) -> None:
    forget_secrets()
    _import_service(role).run(config)


def _import_service(role: str) -> ModuleType:
    gc.disable()  # imports make no garbage, and looking for it would take a quarter of their time
    try:
        return importlib.import_module(f"splitfire.services.{role}.main")
    finally:
        gc.freeze()
        gc.enable()


def encode_start_message(config: ServiceConfig, report_fd: int) -> bytes:
    """Returns what a child reads from standard input. `report_fd` is its pipe for heartbeats and a fatal error."""
    return json.dumps({"config": dataclasses.asdict(config), "report_fd": report_fd, "parent": os.getpid()}).encode()


def decode_config(role: str, values: dict[str, Any]) -> ServiceConfig:
    return config_from_json(_CONFIGS[role], values)


def _main(role: str) -> None:
    if not (encoded := sys.stdin.buffer.read()):
        sys.exit(1)  # the launcher has died
    message = json.loads(encoded)
    exit_with_parent(message["parent"])
    heartbeat.direct_to(message["report_fd"])
    try:
        run_role(role, decode_config(role, message["config"]))
    except SplitfireError as error:
        # At the start, the launcher prints the first report only: every worker is likely to meet the same fault.
        os.write(message["report_fd"], str(error).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    guard_streams()
    _import_service(sys.argv[1])
    _main(sys.argv[1])
