"""The spans of one job on a worker. They change when its phase does, never with each token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from splitfire.telemetry import tracing

Done = Callable[[list[int]], None]


class JobTrace:
    def __init__(self, role: str, traceparent: str, tokens: int) -> None:
        # A job with no context was not traced by its gateway, and would make a trace of its own.
        self._span = tracing.remote(traceparent).child(role, {"splitfire.tokens": tokens}, server=bool(traceparent))
        self.trace_id = self._span.trace_id
        self.computing = False
        self._phase = self._span.child("queue")

    def compute(self) -> None:
        self._enter("compute")

    def preempt(self) -> None:
        self._span.event("preempted")
        self._enter("queue")

    @contextmanager
    def transfer(self, name: str, blocks: int, done: Done) -> Iterator[Done]:
        """Yields a `done` that also ends the transfer's span. The store's spans of one begun inside go under it."""
        span = self._span.child(name, {"splitfire.blocks": blocks})

        def end(missing: list[int]) -> None:
            span.set({"splitfire.blocks_arrived": blocks - len(missing)})
            span.end()
            done(missing)

        with span.active():
            yield end

    def end(self, outcome: str, prompt_tokens_computed: int) -> None:
        self._phase.end()
        self._span.set({"splitfire.outcome": outcome, "splitfire.prompt_tokens_computed": prompt_tokens_computed})
        self._span.end("INTERNAL" if outcome == "failed" else None)

    def _enter(self, phase: str) -> None:
        self._phase.end()
        self._phase, self.computing = self._span.child(phase), phase == "compute"
