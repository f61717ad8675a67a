"""Real worker processes that a real gateway accepts, around a fake runner that can be held back, killed and hung."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

from splitfire import host
from splitfire.config import WorkerConfig
from splitfire.engine.policy import DECODE
from splitfire.worker import service
from splitfire.worker import watchdog as watch
from support.fake_worker import config_digest
from support.stack import MODEL, wait_for
from support.worker_process import FakeModel, WorkerProcess

KILLS = 990  # a prompt that starts with two of these kills its worker
HANGS = 991  # and of these, hangs its step loop


class FaultyWorker(WorkerProcess):
    role = "decode"

    def __init__(self, process):
        self.port = int(process.stdout.peek().split()[0])
        self.address = f"127.0.0.1:{self.port}"
        super().__init__(process)


@contextmanager
def faulty_workers(folder, store=None):
    """Gives a function that starts a decode worker. No step runs while `folder / "hold"` exists."""
    with ExitStack() as processes:

        def start(port=0, drain_timeout_s=60):
            settings = {"port": port, "kvstore": [store.address] if store else [], "drain_timeout_s": drain_timeout_s}
            orders = json.dumps([os.getpid(), config_digest(), str(folder), settings])
            env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            process = processes.enter_context(Popen([sys.executable, "-Pm", __name__, orders], env=env, stdout=PIPE))
            processes.callback(process.kill)
            worker = FaultyWorker(process)
            processes.callback(worker.channel.close)
            return worker

        yield start


@contextmanager
def steps_held(folder):
    (folder / "hold").touch()
    try:
        yield
    finally:
        (folder / "hold").unlink()


def wait_until_ready(gateway, workers):
    wait_for(
        lambda: sum(each["state"] == "ready" for each in gateway.services()[1:] if each["role"] == "decode") == workers
    )


class _Runner(FakeModel):
    def __init__(self, config_digest, folder):
        super().__init__(num_pages=512)
        self.config_digest, self._hold, self._progress = config_digest, Path(folder, "hold"), 0

    def progress(self):
        return self._progress

    def run(self, plan):
        time.sleep(0.002)
        while self._hold.exists():  # as a long prefill: no step ends, but the work goes on
            self._progress += 1
            time.sleep(0.005)
        pairs = set(zip(plan.token_ids, plan.token_ids[1:], strict=False))
        if (KILLS, KILLS) in pairs:
            os.kill(os.getpid(), signal.SIGKILL)
        if (HANGS, HANGS) in pairs:
            time.sleep(600)
        return super().run(plan)


def _main(parent, config_digest, folder, settings):
    class AnnouncingServer(service.RpcServer):
        async def start(self, *names):
            await super().start(*names)
            print(self.port, flush=True)

    host.exit_with_parent(parent)
    service.RpcServer, watch.POLL_INTERVAL_S = AnnouncingServer, 0.2
    service.run_worker(WorkerConfig(MODEL, **settings), DECODE, lambda *_: _Runner(config_digest, folder))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
