import re
from pathlib import Path

import pytest

from splitfire.cli.main import COMMANDS, build_cli

DOCS = Path(__file__).parents[2] / "docs"


def documented(page):
    """The flags in the first column of a page's tables."""
    cells = re.findall(r"^\| (`--.*?) \|", (DOCS / page).read_text(), re.MULTILINE)
    return {flag for cell in cells for flag in re.findall(r"--[a-z-]+", cell)}


@pytest.mark.parametrize(
    ("page", "commands"),
    [("configuration.md", set(COMMANDS) - {"bench", "plan"}), ("bench.md", {"bench"}), ("plan.md", {"plan"})],
)
def test_the_docs_list_every_flag_and_no_other(page, commands):
    options = [option for command in build_cli(commands).commands.values() for option in command.params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts) if flag.startswith("--")}
    assert documented(page) == flags
