"""A log that is broken loses lines and changes nothing else, and no caller's text acts on its reader's terminal."""

import json
import os
import subprocess
import sys

import pytest

from support.pipes import broken_log, full_pipe

START = """
import logging, os, resource, sys, warnings, structlog
from splitfire.telemetry import logs
from splitfire.telemetry.streams import dropped_lines
logs.configure_logging("test")
log = structlog.get_logger()
"""
EVERY_WAY = """
log.info("ours"); logging.warning("a library's"); warnings.warn("a warning"); print("a print", file=sys.stderr)
log.error("an error")
"""


def start(program, stderr, shell_suffix="", **env):
    command = ["sh", "-c", f'exec "$@" {shell_suffix}', "sh", sys.executable, "-P", "-c", START + program]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=os.environ | env, text=True)


def finish(process):
    with process:
        try:
            return (*process.communicate(timeout=30), process.returncode)
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "closed descriptor"])
def test_lines_that_cannot_be_written_are_counted(kind):
    if kind == "full disk" and sys.platform != "linux":
        pytest.skip("only Linux has /dev/full")
    program = EVERY_WAY + "import time\nwhile dropped_lines() < 5: time.sleep(0.01)\nprint(dropped_lines())"
    with broken_log(kind) as log:
        process = start(program, log, "2>&-" if kind == "closed descriptor" else "")
        assert finish(process) == ("5\n", None, 0)


def test_a_blocked_pipe_holds_a_bounded_queue_and_one_line_counts_the_rest():
    program = """
for number in range(2000):
    log.error("line", number=number, text="x" * 10_000)
print(dropped_lines())
sys.stdin.read()
"""
    with full_pipe() as (reading, writing), start(program, writing, SPLITFIRE_LOG_FORMAT="json") as process:
        writing.close()
        dropped, kept = int(process.stdout.readline()), []
        for line in map(json.loads, filter(bytes.strip, reading)):
            if line["event"] != "line":
                break
            kept.append(line["number"])
        assert finish(process)[2] == 0
    assert kept == list(range(2000 - dropped)) and 1 << 20 < len(kept) * 10_000 < 5 << 20
    assert (line["event"], line["count"], line["service"]) == ("log lines were dropped", dropped, "test")


def test_a_file_that_has_room_again_gets_whole_lines_and_the_count(tmp_path):
    program = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
for _ in range(3):
    log.info("lost")
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
log.info("first"); log.info("second")
"""
    with (tmp_path / "log").open("ab") as log:
        assert finish(start(program, log, SPLITFIRE_LOG_FORMAT="json"))[2] == 0
    _torn, *lines = (tmp_path / "log").read_text().splitlines()
    events = [(line["event"], line.get("count")) for line in map(json.loads, lines)]
    assert events == [("first", None), ("log lines were dropped", 3), ("second", None)]


def test_a_blocked_pipe_does_not_hold_the_exit():
    with broken_log("blocked pipe") as log:
        assert finish(start(EVERY_WAY + "raise KeyError", log))[2] == 1


@pytest.mark.parametrize("ending", ["log.error('last'); os._exit(1)", "log.info('last')", "raise KeyError('last')"])
def test_the_last_line_reaches_a_pipe(ending):
    assert "last" in finish(start(ending, subprocess.PIPE))[1].splitlines()[-1]


def test_a_callers_text_stays_text():
    program = r"""
text = "a\x1b]0;title\x07\x9b2J\rb\nforged"
log.info(text, field=text, word=text[:4], listed=[text]); logging.warning("%s", text)
try:
    raise ValueError(text.replace("\n", ""))
except ValueError:
    log.exception("failed")
"""
    logged = finish(start(program, subprocess.PIPE))[1]
    assert logged.replace("\n", "").isprintable() and "\nforged" not in logged
    assert r"word=a\x1b]0" in logged and r"ValueError: a\x1b]0;title\x07\x9b2J\x0db" in logged
