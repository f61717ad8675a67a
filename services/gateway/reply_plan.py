"""All that is fixed about one reply. With its tokens so far, that is all that a worker or the router needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from splitfire.services.gateway.prefixes import Prefix
from splitfire.services.gateway.routing.costs import Demand
from splitfire.services.gateway.workers import USUAL_REPLY_TOKENS
from splitfire.v1.sampling_pb2 import Sampling
from splitfire.v1.worker_pb2 import Job


@dataclass(frozen=True)
class ReplyPlan:
    prompt_ids: Sequence[int]
    sampling: Sampling
    cache_namespace: bytes
    prefix: Prefix
    session: int | None
    deadline_s: float | None  # on time.monotonic's clock
    grammar: str
    may_fill_context: bool  # its max_tokens is the rest of the context, for want of a lower limit

    def write_job(self, job: Job, reply_ids: Sequence[int]) -> None:
        job.token_ids.extend(self.prompt_ids)
        job.token_ids.extend(reply_ids)
        job.prompt_tokens = len(self.prompt_ids)
        job.sampling.CopyFrom(self.sampling)
        job.cache_namespace = self.cache_namespace
        job.grammar = self.grammar
        job.snapshot_positions.extend(self.prefix.snapshot_positions)
        if self.deadline_s is not None:
            job.timeout_seconds = self.deadline_s - time.monotonic()

    def demand(self, reply_tokens: int, stored_tokens: int, snapshot_tokens: int) -> Demand:
        tokens = len(self.prompt_ids) + reply_tokens
        held_tokens = tokens + min(self.sampling.max_tokens - reply_tokens, USUAL_REPLY_TOKENS)
        stored_tokens = max(stored_tokens - (0 if reply_tokens else self.prefix.hole_tokens), 0)
        return Demand(self.prefix.marks, tokens, stored_tokens, held_tokens, self.session, snapshot_tokens)
