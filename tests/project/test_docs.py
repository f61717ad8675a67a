import re
from pathlib import Path

import pytest

from splitfire.cli.commands import COMMANDS, build_cli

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


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    readme, pages = DOCS.parent / "README.md", sorted(DOCS.glob("*.md"))
    for page in (readme, DOCS.parent / "CHANGELOG.md", *pages):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
    assert [page.name for page in pages if f"](docs/{page.name}) |" not in readme.read_text()] == []
