"""A whole stack whose standard output and error take nothing."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from splitfire.config import LOOPBACK
from splitfire.launcher.launcher import reserve_port
from support.cluster import FULL, SMALL_POOL
from support.pipes import broken_log
from support.stack import COMMAND, ON_CPU, START_LIMIT_S, fetch, wait_for
from support.tiny_model import tiny_model

CASES = [("blocked pipe", 1), *([("full disk", 1), ("closed pipe", 2)] if FULL and sys.platform == "linux" else [])]


@pytest.mark.parametrize(("kind", "stages"), CASES)
def test_it_starts_answers_restarts_a_worker_and_stops(kind, stages):
    with ExitStack() as held:
        folder, log = held.enter_context(tiny_model()), held.enter_context(broken_log(kind))
        url = f"http://{LOOPBACK}:{(port := reserve_port(held, LOOPBACK))}"
        flags = [f"--port={port}", "--grpc-port=0", "--prefill-workers=0", f"--decode-pp={stages}", SMALL_POOL]
        process = subprocess.Popen([*COMMAND, "serve", folder, *flags], env=ON_CPU | os.environ, stdout=log, stderr=log)
        held.callback(process.wait)
        held.callback(process.kill)

        def decode_other_than(old_pid):
            assert process.poll() is None
            with suppress(OSError):
                services = json.loads(fetch(f"{url}/status")[1])["services"]
                pids = [each["pid"] for each in services if (each["role"], each["state"]) == ("decode", "ready")]
                return pids and pids != [old_pid] and pids[0]

        first = wait_for(lambda: decode_other_than(None), START_LIMIT_S)
        assert fetch(f"{url}/v1/completions", {"prompt": "Hi", "max_tokens": -1})[0] == 400
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: decode_other_than(first), START_LIMIT_S)
        assert fetch(f"{url}/v1/completions", {"prompt": "Hi", "max_tokens": 2})[0] == 200
        process.terminate()
        assert process.wait(60) == 0
