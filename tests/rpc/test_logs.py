import json
import os
import subprocess
import sys

import pytest

from splitfire.errors import ConfigError
from splitfire.telemetry.logs import configure_logging

SCRIPT = """
import logging, sys, warnings
from splitfire.telemetry.logs import configure_logging
import structlog
assert "rich" not in sys.modules
import rich.console

configure_logging("decode")
structlog.contextvars.bind_contextvars(request_id="r1")
structlog.get_logger().debug("hidden")
structlog.get_logger().info("ours")
logging.getLogger("uvicorn.error").info("routine")
logging.getLogger("uvicorn.error").error("theirs %d", 2, exc_info=KeyError("why"))
warnings.warn("careful")
"""


def test_every_line_has_one_format_and_the_request_id():
    env = {**os.environ, "SPLITFIRE_LOG_FORMAT": "json"}
    run = subprocess.run([sys.executable, "-P", "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    ours, theirs, warning = lines = [json.loads(line) for line in run.stderr.splitlines()]
    assert {(line["service"], line["request_id"]) for line in lines} == {("decode", "r1")}
    assert (ours["event"], theirs["event"], theirs["exception"]) == ("ours", "theirs 2", "KeyError: 'why'")
    assert "careful" in warning["event"]


@pytest.mark.parametrize("variable", ["SPLITFIRE_LOG_LEVEL", "SPLITFIRE_LOG_FORMAT"])
def test_a_wrong_setting_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "loud")
    with pytest.raises(ConfigError, match=f"{variable} is 'loud', but must be one of"):
        configure_logging("decode")
