"""A job that the engine has accepted: its tokens so far, and the account of what they took."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import structlog

from splitfire.engine.job_trace import JobTrace
from splitfire.engine.jobs import Failure, Finish, Job, Limits, PromptScores, Token
from splitfire.engine.sampler import Sampler
from splitfire.engine.sequence import Sequence
from splitfire.errors import Code, RequestError
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.keys import BLOCK_TOKENS

if TYPE_CHECKING:
    from splitfire.grammar.matcher import Matcher

log = structlog.get_logger()

MAX_DRAFT_TOKENS = BLOCK_TOKENS - 1


@dataclass
class Counters:
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    tokens_recomputed: int = 0  # whose KV had been computed before, here or elsewhere
    preemptions: int = 0
    draft_tokens: int = 0  # that a step has checked
    draft_tokens_accepted: int = 0


class Reply:
    def __init__(self, job: Job, sequence: Sequence, limits: Limits, counters: Counters) -> None:
        self.job = job
        self.sequence = sequence
        self.sampler = Sampler(job.sampling, job.token_ids, job.prompt_tokens, limits.vocab_size)
        self.matcher: Matcher | None = None  # set before its first step, if the job has a grammar
        self.trace = JobTrace("prefill" if limits.hands_over else "decode", job.traceparent, len(job.token_ids))
        self.log = log.bind(request_id=job.request_id, trace_id=self.trace.trace_id)
        self._counters = counters
        self._final_length = limits.final_length(job)
        self._prompt_tokens_computed = 0
        # How many leading tokens have had their KV computed, here or elsewhere.
        last = len(job.token_ids) - 1
        self._seen_tokens = last if last >= job.prompt_tokens else min(job.stored_tokens, last)

    @property
    def draft_room(self) -> int:
        """A step gives one token beyond its draft, and none may lie beyond the reply's end."""
        return min(self._final_length - len(self.sequence.token_ids) - 1, MAX_DRAFT_TOKENS)

    def viable(self, draft: list[int]) -> int:
        """How many leading tokens of a draft it could be given, and still go on."""
        length = next((at for at, token_id in enumerate(draft) if token_id in self.job.stop_token_ids), len(draft))
        return len(self.matcher.allowed_along(draft[:length])) - 1 if self.matcher else length

    def draw_after(self, draft: list[int]) -> Draw:
        """The draft is viable."""
        return self.sampler.draw(self.matcher.allowed_along(draft)[-1] if self.matcher else None, draft)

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

    def draws(self, end: int, outputs: int) -> list[Draw]:
        """For the last `outputs` positions of a run, which has its own tokens up to `end`, and then its draft."""
        draws, job = [], self.job
        if self.sequence.scoring_from is not None:
            scored_ids = job.token_ids[end - outputs + 1 : end + 1]
            draws = [Draw(top_logprobs=job.sampling.logprobs, scored_token=token_id) for token_id in scored_ids]
        for drafted in range(outputs - len(draws)):
            draws.append(self.draw_after(self.sequence.draft[:drafted]))
        return draws

    def accept(self, drawn: list[Drawn]) -> list[PromptScores | Token | Failure]:
        """The answers to `draws`. Only the last update can end the job."""
        job, sequence = self.job, self.sequence
        if sequence.scoring_from is None:
            return self._accept_tokens(drawn)
        if any(each.token_id < 0 for each in drawn):
            return [self._not_finite()]
        unscored = job.prompt_tokens - 1 - sequence.scoring_from
        scores, complete = drawn[:unscored], len(drawn) >= unscored
        sequence.scoring_from = None if complete else sequence.scoring_from + len(scores)
        update = PromptScores(job.id, scores, Finish.LENGTH if complete and job.only_scores else None)
        return [update, *map(self._accept_token, drawn[unscored:])]

    def _accept_tokens(self, drawn: list[Drawn]) -> list[PromptScores | Token | Failure]:
        """Each row but the first was computed on a drafted token, and counts only if the row before drew that token."""
        draft, self.sequence.draft = self.sequence.draft, []
        updates: list[PromptScores | Token | Failure] = [last := self._accept_token(drawn[0])]
        for guess, each in zip(draft, drawn[1:], strict=False):
            if isinstance(last, Failure) or last.finish or last.drawn.token_id != guess:
                break
            updates.append(last := self._accept_token(each))
        self._seen_tokens += len(updates) - 1
        self._counters.draft_tokens += len(drawn) - 1
        self._counters.draft_tokens_accepted += len(updates) - 1
        return updates

    def _not_finite(self) -> Failure:
        self.log.error("logits are not finite", position=self.sequence.computed)
        return Failure(self.job.id, RequestError("the model's logits are not finite", Code.INTERNAL))

    def _accept_token(self, drawn: Drawn) -> Token | Failure:
        if drawn.token_id < 0:
            return self._not_finite()
        job, token_ids, matcher = self.job, self.sequence.token_ids, self.matcher
        is_first = len(token_ids) == len(job.token_ids)
        cached_tokens = max(job.prompt_tokens - self._prompt_tokens_computed, 0) if is_first else None
        token_ids.append(drawn.token_id)
        self.sampler.accept(drawn.token_id)
        self._counters.tokens_generated += 1
        finish = None
        if drawn.token_id in job.stop_token_ids or (matcher and drawn.token_id in matcher.end_token_ids):
            finish = Finish.STOP
        elif len(token_ids) >= self._final_length:
            finish = Finish.LENGTH
        elif matcher:
            try:
                matcher.accept(drawn.token_id)
            except RequestError as error:
                self.log.warning("constraint failed")  # its cause may quote the request
                return Failure(job.id, error)
        return Token(job.id, drawn, job.sampling.logprobs is not None, cached_tokens, finish)

    def end(self, outcome: str) -> None:
        self.trace.end(outcome, self._prompt_tokens_computed)
        self.log.debug("job ended", outcome=outcome, tokens=len(self.sequence.token_ids))
