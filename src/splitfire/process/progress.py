"""What a loading service tells its launcher. The reports are frames in the pipe that later carries its heartbeats."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from splitfire.process import heartbeat

Item = TypeVar("Item")
Report = dict[str, Any]  # a `phase` with the `share` of it that is done; or at the end, what the worker can serve

INTERVAL_S = 0.1
_FRAME = re.compile(rb"\x01([ -~]*)\x02")  # each is written at once, and a read takes all that the pipe holds


def report(**fields: object) -> None:
    """Sends a report. Does nothing if no launcher is waiting for this process."""
    heartbeat.send_early(b"\x01%b\x02" % json.dumps(fields).encode())


def tracked(phase: str, items: Iterable[Item], sizes: Sequence[int]) -> Iterator[Item]:
    """Yields the items, and reports how much of their total size has been taken."""
    done, total, due_s = 0, max(sum(sizes), 1), time.monotonic() + INTERVAL_S
    report(phase=phase, share=0)
    for item, size in zip(items, sizes, strict=True):
        yield item
        done += size
        if (now_s := time.monotonic()) >= due_s:
            report(phase=phase, share=done / total)
            due_s = now_s + INTERVAL_S
    report()


def take_reports(data: bytes) -> tuple[Report | None, bytes]:
    """Returns the last report in what was read from a pipe, and all else that was read."""
    frames = _FRAME.findall(data)
    return json.loads(frames[-1]) if frames else None, _FRAME.sub(b"", data)
