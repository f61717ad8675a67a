"""On PYTHONPATH, this changes a worker process in the ways that TEST_HOOKS lists. `support.stack.hooked` sets both."""

import os
import sys
from functools import partial
from pathlib import Path

HOOKS = os.environ.get("TEST_HOOKS", "").split() if {"prefill", "decode"} & set(sys.orig_argv) else []

if library := os.environ.get("TEST_NATIVE_LIBRARY"):  # in every process, ranks too
    from splitfire.kernels.cpu import abi

    abi.library = partial(abi.library, Path(library))

if "untimed" in HOOKS:  # so that its drafts are the same on a busy machine
    from splitfire.engine.spec_decode.costs import StepCosts

    StepCosts.record = lambda self, rows, seconds: None

if "garbage" in HOOKS:  # in the driver rank's part of each page, as it is allocated
    sys.path.append(str(Path(__file__).parents[2]))
    from splitfire.engine.engine import Engine
    from support.garbage import fill_with_garbage

    def allocate_garbage(runner, pool, allocate):
        fill_with_garbage(runner, pool, page := allocate())
        return page

    def start(engine, runner, *arguments, _start=Engine.__init__):
        _start(engine, runner, *arguments)
        for number, pool in enumerate(engine.manager.pools):
            pool.allocate = partial(allocate_garbage, runner, number, pool.allocate)
        print("pages are filled with garbage; asynchronous:", runner.is_async, file=sys.stderr, flush=True)

    Engine.__init__ = start

if "never_loads" in HOOKS:
    import threading

    from splitfire.worker import service

    service._start = lambda *_: threading.Event().wait()

if "one_fork" in HOOKS:  # as when the host runs out of processes

    def fork_once(_fork=os.fork):
        os.fork = partial(os._exit, 1)
        return _fork()

    os.fork = fork_once
