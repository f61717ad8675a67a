"""Checks the variables that a command starts with, since a silently ignored setting can leave a server open."""

import os
import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher, get_close_matches
from itertools import pairwise

from typer.core import TyperGroup

from splitfire.cli.commands import COMMANDS, PREFIX, SERVICES, build_cli, variable_of
from splitfire.errors import ConfigError
from splitfire.process.credentials import TOKEN_VARIABLE

_WORKERS = {"serve", "prefill", "decode"}
_WITHOUT_A_FLAG = {  # each with the commands that read it
    "SPLITFIRE_CACHE_DIR": SERVICES | {"doctor"},
    TOKEN_VARIABLE: SERVICES,
    "SPLITFIRE_CPU_ISA": _WORKERS | {"doctor", "pack", "unpack"},
    "SPLITFIRE_RANK_TRANSPORT": _WORKERS,
    "SPLITFIRE_LOG_LEVEL": SERVICES,
    "SPLITFIRE_LOG_FORMAT": SERVICES,
}
# A service is less protected without one of these, so an empty value is a secret that failed to arrive, not "unset".
NEVER_EMPTY = (
    "--api-key",
    "--api-key-file",
    "--allowed-hosts",
    "--cluster-token-file",
    "--tls-cert",
    "--tls-key",
    "--tls-ca",
)
_TEST_PREFIX = "SPLITFIRE_TEST_"
# What Kubernetes sets in every pod for each Service. The Service's NAME_PORT is told by its value instead.
_SERVICE_LINK = re.compile(r".+_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_(PROTO|PORT|ADDR))?)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://.*")
_NEAR = 0.8  # difflib's ratio: SPLITFIRE with one slip is above it, and SPLITWISE is below


def known_variables() -> dict[str, set[str]]:
    """Lists the SPLITFIRE_* variables that each command reads."""
    cli = build_cli()
    return {name: _variables(cli, name) for name in COMMANDS}


def check_environment(cli: TyperGroup, command: str, arguments: Sequence[str]) -> None:
    """Raises ConfigError for a variable that is misspelt, or a security setting that is empty. It quotes no value."""
    for name, value in list(os.environ.items()):
        if name.startswith(PREFIX) and name.endswith("_PORT") and _SERVICE_URL.fullmatch(value):
            del os.environ[name]  # for a Service named splitfire, it would be taken for --port
    known = _variables(cli, command)
    _check_names(known)
    if command in SERVICES:
        _check_not_empty(known, arguments)


def _variables(cli: TyperGroup, command: str) -> set[str]:
    names = {each.envvar for each in cli.commands[command].params if isinstance(each.envvar, str)}
    return names | {name for name, readers in _WITHOUT_A_FLAG.items() if command in readers}


def _check_names(own: set[str]) -> None:
    known = own | set(_WITHOUT_A_FLAG)
    unknown = {name for name in os.environ if name not in known and _may_be_meant_for_us(name)}
    for command in COMMANDS:  # one at a time, since each costs imports and the services come first
        if unknown <= known:
            return
        known |= _variables(build_cli([command]), command)
    faults = []
    for name in sorted(unknown - known):
        nearest, is_near = _nearest(name, known)
        # Without our exact prefix, it may be another program's. Only the near miss of an unset variable is ours.
        if name.startswith(PREFIX) or (is_near and nearest not in os.environ):
            faults.append(f"{name!a} is not a variable of Splitfire: unset it, or rename it (the nearest is {nearest})")
    if faults:
        raise ConfigError("; ".join(faults))


def _may_be_meant_for_us(name: str) -> bool:
    if name.startswith(_TEST_PREFIX) or _SERVICE_LINK.fullmatch(name) or _SERVICE_URL.fullmatch(os.environ[name]):
        return False
    ours = _letters(PREFIX)
    return SequenceMatcher(None, _letters(name)[: len(ours)], ours).ratio() >= _NEAR


def _nearest(name: str, known: Collection[str]) -> tuple[str, bool]:
    """Returns the known name that is most like `name`, and whether what follows their prefixes is alike too."""
    by_letters = {_letters(each): each for each in known}
    [letters] = get_close_matches(_letters(name), by_letters, n=1, cutoff=0)
    setting = letters.removeprefix(_letters(PREFIX))
    return by_letters[letters], SequenceMatcher(None, _letters(name)[-len(setting) :], setting).ratio() >= _NEAR


def _letters(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


def _check_not_empty(known: set[str], arguments: Sequence[str]) -> None:
    given = [*pairwise(arguments), *(word.partition("=")[::2] for word in arguments if "=" in word)]
    for flag, value in given:
        if flag in (*NEVER_EMPTY, "--host") and not value.strip():  # to a socket, an empty host is every address
            raise ConfigError(f"{flag} is empty: give it a value, or leave it out")
    flags = {flag for flag, _ in given}
    names = [variable_of(flag) for flag in NEVER_EMPTY if flag not in flags]  # a flag beats its variable
    for name in names if "--cluster-token-file" in flags else [*names, TOKEN_VARIABLE]:
        if name in known and name in os.environ and not os.environ[name].strip():
            raise ConfigError(f"{name} is empty: give it a value, or unset it")
