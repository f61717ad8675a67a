"""Services that are started one by one, so that workers of several shapes can be paired without a restart."""

import json
import os
import re
from contextlib import contextmanager

from support.stack import FREE_PORTS, START_LIMIT_S, fetch, running, wait_for

FULL = bool(os.environ.get("SPLITFIRE_TEST_FULL"))
SMALL_POOL = "--kv-cache-memory=64MiB"
OVER_GLOO = {"SPLITFIRE_RANK_TRANSPORT": "gloo"}


def layout_flags(tp, pp):
    return f"--tensor-parallel-size={tp}", f"--pipeline-parallel-size={pp}"


def logged(command, pattern):
    """Waits for the line, and gives the pattern's groups."""

    def found():
        assert command.process.poll() is None, f"it exited with status {command.process.returncode}:\n{command.log()}"
        return re.search(pattern, command.log())

    return wait_for(found, START_LIMIT_S).groups()


def address_of(service):
    return logged(service, r"ready +address=(\S+)")[0]


class Gateway:
    def __init__(self, command):
        self.grpc_address, http_address = logged(command, r"listening +grpc=(\S+) +http=(\S+)")
        self.url = f"http://{http_address}"
        wait_for(self._is_whole, START_LIMIT_S)

    def _is_whole(self):
        states = [service["state"] for service in self.status()["services"]]
        assert not any(state.startswith("refused") for state in states), states
        return set(states) == {"ready"}

    def status(self):
        return json.loads(fetch(f"{self.url}/status")[1])

    def service(self, role):
        return next(service for service in self.status()["services"] if service["role"] == role)


@contextmanager
def gateway_of(model, decode, prefill="none", kvstore="none", env=None):
    flags = (f"--prefill={prefill}", f"--decode={decode}", f"--kvstore={kvstore}", "--drain-timeout=0")
    with running("gateway", str(model), *FREE_PORTS, *flags, env=env) as command:
        yield Gateway(command)
