"""Service discovery: resolves the DNS names and address files in a flag, and follows their changes."""

import ipaddress
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from splitfire.config import MIB
from splitfire.errors import ConfigError
from splitfire.rpc.channels import check_address, join_address

log = structlog.get_logger()

REFRESH_S = 2.0
_MAX_FILE_BYTES = MIB
_NO_RECORDS = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


@dataclass(frozen=True, order=True)
class Endpoint:
    address: str  # IP:PORT
    server_name: str  # the host as it was listed, which its certificate must name


class Discovery:
    """Resolves entries of IP:PORT, NAME:PORT or @FILE (a list of those). A source that fails keeps its last answer."""

    def __init__(self, entries: Sequence[str]) -> None:
        """Raises ConfigError for a bad entry or file."""
        self._files = {entry[1:]: read_addresses(entry[1:]) for entry in entries if entry.startswith("@")}
        self._addresses = [check_address(entry) for entry in entries if not entry.startswith("@")]
        self._answers: dict[str, list[Endpoint]] = {}
        self._failures: dict[str, str] = {}
        self._stopping = threading.Event()

    def start(self, on_change: Callable[[list[Endpoint]], None]) -> None:
        """Starts a thread that polls the entries, and calls `on_change` with the first answer and each that differs."""
        threading.Thread(target=self._follow, args=(on_change,), name="discovery", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def resolve(self) -> list[Endpoint]:
        """Returns the current endpoints in the order listed, with no address twice."""
        failures = {}
        for path in self._files:
            try:
                self._files[path] = read_addresses(path)
            except ConfigError as error:
                failures[path] = str(error)
        answers = {}
        for address in dict.fromkeys(self._addresses + [each for listed in self._files.values() for each in listed]):
            try:
                answers[address] = _look_up(address)
            except (OSError, UnicodeError) as error:
                answers[address] = self._answers.get(address, [])
                failures[address] = f"cannot look up {address}: {error}"
            else:
                if not answers[address] and self._answers.get(address) != []:
                    log.warning("a name has no addresses for now", name=address)
        for source, cause in failures.items():
            if cause != self._failures.get(source):
                log.warning("discovery failed, so its last answer stands", cause=cause)
        self._answers, self._failures = answers, failures
        unique: dict[str, Endpoint] = {}
        for endpoints in answers.values():
            for endpoint in endpoints:
                unique.setdefault(endpoint.address, endpoint)
        return list(unique.values())

    def _follow(self, on_change: Callable[[list[Endpoint]], None]) -> None:
        fixed = not self._files and all(_is_ip(_host_of(address)) for address in self._addresses)
        last = None
        while True:
            endpoints = self.resolve()
            if endpoints != last and not self._stopping.is_set():
                on_change(last := endpoints)
            if fixed or self._stopping.wait(REFRESH_S):
                return


def read_addresses(path: str) -> list[str]:
    """Reads a file of addresses. They are separated by commas or white space, and # starts a comment."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"the address list {path} is over {_MAX_FILE_BYTES // MIB} MiB")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the address list {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"the address list {path} is not UTF-8 text") from None
    addresses: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            addresses += map(check_address, line.partition("#")[0].replace(",", " ").split())
        except ConfigError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    return addresses


def _look_up(address: str) -> list[Endpoint]:
    host, port = _host_of(address), int(address.rpartition(":")[2])
    if _is_ip(host):
        return [Endpoint(join_address(host, port), host)]
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_RECORDS:
            return []
        raise
    # Where both families answer, they are the same services twice, and services listen on IPv4 by default.
    records = [record for record in found if record[0] == socket.AF_INET] or found
    return sorted({Endpoint(join_address(str(record[4][0]), port), host) for record in records})


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
