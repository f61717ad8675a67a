"""The `splitfire` command."""

import importlib
import os
import sys
from collections.abc import Iterable
from typing import Annotated

import typer
from typer.core import TyperGroup

from splitfire.cli.credentials import spread_keys
from splitfire.errors import SplitfireError

# Each command is the function of its name in this module of `splitfire.cli`.
COMMANDS = {
    "serve": "serve",
    "gateway": "standalone",
    "prefill": "standalone",
    "decode": "standalone",
    "kvstore": "standalone",
    "plan": "plan",
    "doctor": "doctor",
    "chat": "chat",
    "bench": "bench",
    "pack": "pack",
    "unpack": "pack",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"splitfire {version('splitfire')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Splitfire, a disaggregated LLM inference server. Start with `splitfire serve`."""


def build_cli(names: Iterable[str] = COMMANDS) -> TyperGroup:
    """The named commands, with a SPLITFIRE_* variable for each of their flags."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"max_content_width": 120})
    app.callback()(_root)
    for name in names:
        app.command(name)(getattr(importlib.import_module(f"splitfire.cli.{COMMANDS[name]}"), name))
    group = typer.main.get_group(app)
    for command in group.commands.values():
        for option in command.params:
            if option.param_type_name == "option":
                option.envvar = "SPLITFIRE_" + max(option.opts, key=len).lstrip("-").replace("-", "_").upper()
    return group


def main() -> None:
    # OpenBLAS starts a thread for each core when numpy is imported, and nothing here uses them. Children inherit this.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    _drop_service_links()
    arguments = sys.argv[1:] or ["--help"]
    # Importing the other commands would only slow the start.
    cli = build_cli(arguments[:1] if arguments[0] in COMMANDS else COMMANDS)
    try:
        if arguments[0] in ("serve", "gateway"):
            arguments = spread_keys(arguments)
        status = cli.main(arguments, prog_name="splitfire", standalone_mode=False)
    except SplitfireError as error:
        status = _fail(str(error), 1)
    except typer.TyperException as error:
        status = _fail(error.format_message(), error.exit_code)
    except typer.Abort:
        status = 1
    sys.exit(status)


def _drop_service_links() -> None:
    """For a Service named splitfire, Kubernetes sets SPLITFIRE_PORT=tcp://… in every pod. That is no setting."""
    for name, value in list(os.environ.items()):
        if name.startswith("SPLITFIRE_") and value.startswith("tcp://"):
            del os.environ[name]


def _fail(message: str, status: int) -> int:
    print("error:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
