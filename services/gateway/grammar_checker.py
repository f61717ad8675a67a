"""Compiles each new grammar once, in a child process: a thread could not be stopped, and its crash would be ours."""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections import OrderedDict
from contextlib import suppress
from weakref import WeakValueDictionary

import structlog

from splitfire.errors import Code, RequestError
from splitfire.grammar.constraints import MAX_COMPILE_CPU_S, Constraint
from splitfire.kv.keys import digest

log = structlog.get_logger()

_COMMAND = (sys.executable, "-P", "-m", "splitfire.grammar.check")
_CHILDREN = 2  # so that one slow grammar does not hold up the next
_REMEMBERED = 4096
# A child limits its own CPU time. This is for one that gets none.
_STUCK_S = 60.0
_FAULTS = {
    -signal.SIGPROF: f"it is too complex to compile in {MAX_COMPILE_CPU_S:g} seconds",
    **dict.fromkeys((-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT), "it is too complex or too deeply nested"),
}


class GrammarChecker:
    """Remembers which grammars compile. Its child processes start when first needed, and end with the gateway."""

    def __init__(self) -> None:
        self._faults: OrderedDict[bytes, str] = OrderedDict()  # least recently used first; empty for a good grammar
        self._turns = asyncio.Semaphore(_CHILDREN)
        # A tenant's long queue waits here, so that others pass it.
        self._tenants_turns: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()
        self._idle: list[Process] = []

    async def check(self, constraint: Constraint, cache_namespace: bytes, tenant: bytes = b"") -> str:
        """Returns a constraint's grammar for the workers, or raises RequestError if it does not compile."""
        # Here and in workers, grammars are cached by their text. A quick answer must not show who else has a schema.
        grammar = f"{constraint.grammar}// {cache_namespace.hex()}\n"
        key = digest(grammar.encode())
        if key not in self._faults:
            async with self._tenants_turns.setdefault(tenant, asyncio.Semaphore(_CHILDREN)), self._turns:
                if key not in self._faults:
                    self._faults[key] = await self._ask(grammar)
        self._faults.move_to_end(key)
        if len(self._faults) > _REMEMBERED:
            self._faults.popitem(last=False)
        if fault := self._faults[key]:
            raise RequestError(f"{constraint.field} cannot be used: {fault}", field=constraint.field)
        return grammar

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, grammar: str) -> str:
        self._idle = [child for child in self._idle if child.returncode is None]
        child = self._idle.pop() if self._idle else await _start()
        assert child.stdin and child.stdout
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_STUCK_S):
                    child.stdin.write(json.dumps(grammar).encode() + b"\n")
                    if answer := await child.stdout.readline():
                        self._idle.append(child)
                        return str(json.loads(answer))
                    if fault := _FAULTS.get(await child.wait()):
                        return fault
        finally:
            if child not in self._idle:
                await _end(child)
        log.error("the grammar checker failed", status=child.returncode)
        raise RequestError("the constraint could not be checked: try again", Code.UNAVAILABLE)


async def _start() -> Process:
    return await asyncio.create_subprocess_exec(*_COMMAND, stdin=PIPE, stdout=PIPE)


async def _end(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
    await child.wait()
