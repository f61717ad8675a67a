"""A job that the engine has accepted: its tokens so far, and the account of what they took."""

from dataclasses import dataclass

import structlog

from splitfire.engine.job_trace import JobTrace
from splitfire.engine.jobs import Failure, Finish, Job, Limits, Token
from splitfire.engine.sampling import Sampler
from splitfire.errors import Code, RequestError
from splitfire.kernels.draws import Drawn
from splitfire.scheduling.sequence import Sequence

log = structlog.get_logger()


@dataclass
class Counters:
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    tokens_recomputed: int = 0  # whose KV had been computed before, here or elsewhere
    preemptions: int = 0


class Reply:
    def __init__(self, job: Job, sequence: Sequence, limits: Limits, counters: Counters) -> None:
        self.job = job
        self.sequence = sequence
        self.sampler = Sampler(job.sampling, job.token_ids, job.prompt_tokens, limits.vocab_size)
        self.trace = JobTrace("prefill" if limits.hands_over else "decode", job.traceparent, len(job.token_ids))
        self.log = log.bind(request_id=job.request_id, trace_id=self.trace.trace_id)
        self._counters = counters
        self._final_length = limits.final_length(job)
        self._prompt_tokens_computed = 0
        # How many leading tokens have had their KV computed, here or elsewhere.
        last = len(job.token_ids) - 1
        self._seen_tokens = last if last >= job.prompt_tokens else min(job.stored_tokens, last)

    def count_run(self, start: int) -> None:
        """A step has computed its tokens from there on."""
        end = self.sequence.computed
        if start < self._seen_tokens:
            self._counters.tokens_recomputed += min(end, self._seen_tokens) - start
        if end > self._seen_tokens:
            self._seen_tokens = end
        if start < self.job.prompt_tokens:
            tokens = min(end, self.job.prompt_tokens) - start
            self._prompt_tokens_computed += tokens
            self._counters.prompt_tokens_computed += tokens

    def count_preemption(self) -> None:
        self._counters.preemptions += 1
        self.trace.preempt()
        self.log.debug("job preempted")

    def accept(self, drawn: Drawn) -> Token | Failure:
        job, token_ids = self.job, self.sequence.token_ids
        if drawn.token_id < 0:
            self.log.error("logits are not finite", position=len(token_ids))
            return Failure(job.id, RequestError("the model's logits are not finite", Code.INTERNAL))
        is_first = len(token_ids) == len(job.token_ids)
        cached_tokens = max(job.prompt_tokens - self._prompt_tokens_computed, 0) if is_first else None
        token_ids.append(drawn.token_id)
        self.sampler.accept(drawn.token_id)
        self._counters.tokens_generated += 1
        finish = None
        if drawn.token_id in job.stop_token_ids:
            finish = Finish.STOP
        elif len(token_ids) >= self._final_length:
            finish = Finish.LENGTH
        return Token(job.id, drawn, job.sampling.logprobs is not None, cached_tokens, finish)

    def end(self, outcome: str) -> None:
        self.trace.end(outcome, self._prompt_tokens_computed)
        self.log.debug("job ended", outcome=outcome, tokens=len(self.sequence.token_ids))
