"""The spans of one job on a worker, and its time in the queue. A span is made for each phase, never for a token."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opentelemetry.trace import SpanKind, set_span_in_context

from splitfire.telemetry import tracing

Done = Callable[[list[int]], None]


class JobTrace:
    """Follows one job through its phases, `queue` and `compute`."""

    def __init__(self, role: str, traceparent: str, tokens: int) -> None:
        # A job with no context was not traced by its gateway, and would make a trace of its own.
        caller = tracing.caller_context(traceparent)
        self._tracer = tracing.tracer_within(caller)
        self._span = self._tracer.start_span(role, caller, SpanKind.SERVER, {"splitfire.tokens": tokens})
        self._context = set_span_in_context(self._span, caller)
        self.trace_id = tracing.trace_id(self._span)
        self.queue_s = 0.0  # before its first step, and after each preemption
        self.wants_step = True  # False while `step` would have nothing to record
        self._phase = self._tracer.start_span("queue", self._context)
        self._since_s = time.monotonic()  # the start of its wait, or of its latest step
        self._steps = self._batch_sum = self._largest_batch = 0  # of the `compute` phase that it is in
        self._longest_itl_s = 0.0

    def step(self, batch_size: int) -> None:
        """Notes that a step of this many sequences begins to compute it."""
        now_s = time.monotonic()
        if self._steps:
            self._longest_itl_s = max(self._longest_itl_s, now_s - self._since_s)
        else:
            self.queue_s += now_s - self._since_s
            self._enter("compute")
            self.wants_step = self._phase.is_recording()
        self._since_s = now_s
        self._steps += 1
        self._batch_sum += batch_size
        self._largest_batch = max(self._largest_batch, batch_size)

    def preempt(self) -> None:
        self._span.add_event("preempted")
        if self._steps:
            self._enter("queue")
            self._since_s, self.wants_step = time.monotonic(), True

    @contextmanager
    def transfer(self, name: str, blocks: int, done: Done) -> Iterator[Done]:
        """Yields a `done` that also ends the transfer's span. The store's spans of one begun inside go under it."""
        span = self._tracer.start_span(name, self._context, SpanKind.CLIENT, {"splitfire.blocks": blocks})

        def end(missing: list[int]) -> None:
            tracing.end_span(span, attributes={"splitfire.blocks_arrived": blocks - len(missing)})
            done(missing)

        with tracing.use_span(span):
            yield end

    def end(self, outcome: str, prompt_tokens_computed: int, error_type: str | None = None) -> None:
        self._end_phase()
        attributes = {"splitfire.outcome": outcome, "splitfire.prompt_tokens_computed": prompt_tokens_computed}
        tracing.end_span(self._span, error_type, attributes)

    def _enter(self, phase: str) -> None:
        self._end_phase()
        self._phase = self._tracer.start_span(phase, self._context)

    def _end_phase(self) -> None:
        if self._steps:
            self._phase.set_attributes(
                {
                    "splitfire.steps": self._steps,
                    "splitfire.batch_size.mean": self._batch_sum / self._steps,
                    "splitfire.batch_size.max": self._largest_batch,
                    "splitfire.longest_itl": max(self._longest_itl_s, time.monotonic() - self._since_s),
                }
            )
        tracing.end_span(self._phase)
        self._steps = self._batch_sum = self._largest_batch = 0
        self._longest_itl_s = 0.0
