"""Sends a workload: on a schedule at a rate, or from a fixed number of callers."""

import asyncio
import contextlib
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvloop

from splitfire.bench.client import Client, RequestResult, Target
from splitfire.bench.replay import Replay
from splitfire.bench.workload import Workload


@dataclass(frozen=True)
class Run:
    base_url: str
    model: str
    workload: Workload | Replay
    results: list[RequestResult]  # in the order sent


def run_workload(target: Target, model: str | None, workload: Workload | Replay, on_result: Callable[[], None]) -> Run:
    with contextlib.suppress(ValueError, OSError):  # each request in flight holds a descriptor
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return uvloop.run(_run(target, model, workload, on_result))


async def _run(target: Target, model: str | None, workload: Workload | Replay, on_result: Callable[[], None]) -> Run:
    client = Client(target)
    results: list[RequestResult] = []

    async def send(body: dict[str, Any], sent_s: float) -> None:
        results.append(await client.complete(workload.api, body, sent_s))
        on_result()

    async def caller() -> None:
        for body in bodies:
            await send(body, client.now_s())

    try:
        model = model or await client.first_model()
        bodies = iter(workload.bodies(model))
        client.start_clock()
        async with asyncio.TaskGroup() as tasks:
            if workload.concurrency is not None:
                for _ in range(min(workload.concurrency, workload.requests)):
                    tasks.create_task(caller())
            else:
                for due_s, body in zip(workload.arrivals_s(), bodies, strict=True):
                    await asyncio.sleep(due_s - client.now_s())
                    # Timed from when it was due, so that a client that falls behind hides no delay.
                    tasks.create_task(send(body, min(due_s, client.now_s())))
    finally:
        await client.close()
    return Run(target.base_url, model, workload, sorted(results, key=lambda result: result.sent_s))
