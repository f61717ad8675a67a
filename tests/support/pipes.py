"""Logs that do not work."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def full_pipe():
    """Yields both ends of a pipe that is full of empty lines, so that the next write blocks."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as reading, os.fdopen(writer, "wb", 0) as writing:
        os.set_blocking(writer, False)
        with suppress(BlockingIOError):
            while True:
                os.write(writer, b"\n" * 512)
        os.set_blocking(writer, True)
        yield reading, writing


@contextmanager
def broken_log(kind):
    """Yields a file to which no write succeeds: a `full disk`, a `closed pipe` or a `blocked pipe`."""
    if kind == "full disk":
        with Path("/dev/full").open("wb", 0) as file:
            yield file
    else:
        with full_pipe() as (reading, writing):
            if kind == "closed pipe":
                reading.close()
            yield writing
