"""What the Dockerfile gives a container, and whether `splitfire` takes a container's settings."""

import os
import re
from pathlib import Path
from unittest import mock

from splitfire.cli.main import build_cli
from support.cli import invoke

ROOT = Path(__file__).parents[2]
_WITHOUT_A_FLAG = {"SPLITFIRE_CACHE_DIR", "SPLITFIRE_CLUSTER_TOKEN", "SPLITFIRE_LOG_FORMAT", "SPLITFIRE_MODEL"}


def image_environment():
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").partition(" AS runtime\n")[2].partition("\nFROM")[0]
    settings = " ".join(re.findall(r"^ENV (.*)$", stage, re.MULTILINE)).split()
    return dict(setting.split("=") for setting in settings if not setting.startswith("PATH="))


def check_command(arguments, environment):
    """The config that the service would run with. A misspelt variable fails here, where it would be ignored."""
    environment = image_environment() | environment
    known = {option.envvar for command in build_cli().commands.values() for option in command.params}
    assert {name for name in environment if name.startswith("SPLITFIRE_")} <= known | _WITHOUT_A_FLAG
    values = {name: value for name, value in environment.items() if value and not value.startswith("/")}
    with mock.patch("splitfire.cli.standalone.run_role") as run_role, mock.patch.dict(os.environ, values):
        outcome = invoke(*arguments)
    assert outcome.status == 0, outcome.stderr
    return run_role.call_args.args[1]
