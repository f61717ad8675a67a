"""The `splitfire` command."""

import gc
import os
import sys
from collections.abc import Sequence
from itertools import pairwise

import typer
from typer.core import TyperGroup, TyperOption

from splitfire.cli.commands import COMMANDS, HELP_FLAGS, SERVICES, build_cli, variable_of
from splitfire.cli.environment import check_environment
from splitfire.errors import FlagErrors, SplitfireError
from splitfire.process.credentials import spread_keys
from splitfire.telemetry.escapes import escape_controls
from splitfire.telemetry.streams import guard_streams


def main() -> None:
    # OpenBLAS starts a thread for each core when numpy is imported, and nothing here uses them. Children inherit this.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    arguments = sys.argv[1:] or ["--help"]
    name = arguments[0]
    if name in SERVICES:
        guard_streams()
    if name == "serve":  # every service waits for the launcher's imports, which make objects but no garbage
        gc.set_threshold(50_000)
    # Importing the other commands would only slow the start.
    cli = build_cli([name] if name in COMMANDS else COMMANDS)
    several: Sequence[object] = ()  # each model's arguments, if there is more than one
    try:
        if name in COMMANDS and set(HELP_FLAGS) & set(arguments):
            arguments = [name, "--help"]  # whatever else is there, such as flags that only `translate` knows
        elif name in COMMANDS:
            if name not in SERVICES:
                _check_values_given(cli, name, arguments)
            elif not _is_plain(cli, name, arguments[1:]):
                from splitfire.cli.translation import translate

                words, several = translate(cli, name, arguments[1:])
                arguments = [name, *words]
            check_environment(cli, name, arguments)
        if name in ("serve", "gateway"):
            arguments = spread_keys(arguments)
        status = cli.main(arguments, prog_name="splitfire", standalone_mode=False, obj=several)
    except FlagErrors as error:
        for fault in error.faults:
            status = _fail(fault, 2)
    except SplitfireError as error:
        status = _fail(str(error), 1)
    except typer.TyperException as error:
        status = _fail(error.format_message(), error.exit_code)
    except typer.Abort:
        status = 1
    sys.exit(status)


def _is_plain(cli: TyperGroup, name: str, arguments: list[str]) -> bool:
    """Returns whether a service's arguments need no translation: they are its own flags, and the parser takes them."""
    command = cli.commands[name]
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)} - {"--config"}
    if os.getenv(variable_of("--config")) or any(
        w.startswith("-") and w.partition("=")[0] not in own for w in arguments
    ):
        return False
    triples = zip(arguments, arguments[2:], strict=False)
    if any(
        word in ("--served-model-name", "--allowed-media-domains") and not second.startswith("-")
        for word, second in triples
    ):
        return False
    try:
        _check_values_given(cli, name, arguments)
        command.make_context(name, spread_keys(arguments) if "--api-key" in own else list(arguments))
    except typer.TyperException:
        return False
    return True


def _check_values_given(cli: TyperGroup, name: str, arguments: list[str]) -> None:
    """Refuses a flag whose value is another flag, as an unset shell variable leaves it.

    The parser would take `--api-key $KEY --port 80` to give the keys `--port` and `80`.
    """
    options = [each for each in cli.commands[name].params if isinstance(each, TyperOption)]
    takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
    for word, following in pairwise(arguments):
        if takes_value.get(word) and (flag := following.partition("=")[0]) in takes_value:
            raise typer.BadParameter(f"it has none, since {flag} follows it", param_hint=word)


def _fail(message: str, status: int) -> int:
    print("error:", *(escape_controls(line.strip()) for line in message.splitlines()), file=sys.stderr)
    return status
