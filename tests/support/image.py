"""What the Dockerfile gives a container, and whether `splitfire` takes a container's settings."""

import re
from pathlib import Path
from unittest import mock

from support.cli import invoke

ROOT = Path(__file__).parents[2]
DEFAULT_REVISION = "a10cc1512eabd3dde888204e902eca88bddb4951"  # of the default model


def image_environment():
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").partition(" AS runtime\n")[2].partition("\nFROM")[0]
    settings = " ".join(re.findall(r"^ENV (.*)$", stage, re.MULTILINE)).split()
    return dict(setting.split("=") for setting in settings if not setting.startswith("PATH="))


def run_command(arguments, environment):
    """Runs a service's command up to the service itself. Returns the outcome, and the config if it got that far."""
    with mock.patch("splitfire.cli.standalone.run_role") as run_role:
        outcome = invoke(*arguments, env=environment)
    return outcome, run_role.call_args and run_role.call_args.args[1]


def check_command(arguments, environment):
    """The config that the service would run with, in a container with this environment."""
    outcome, config = run_command(arguments, environment)
    assert outcome.status == 0, outcome.stderr
    return config
