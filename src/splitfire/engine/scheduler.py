"""Decides what each step computes. There are no phases: a step spends its tokens on whatever lacks KV.

Streams come first, then prompts, oldest first. With several pipeline stages, each step takes one stage's share of
both. Every layer runs the steps in order, so a prompt's next chunk need not wait for the last one to end. Streams'
drafts get only the tokens and pages that nothing else needs.

A page has one writer at a time. Of the sequences that hold a block, whichever gets to it first computes or fetches
it, and the others step over it once it is filled. Only a block that is filled in some groups and not in others is
computed again, which writes to the filled pages what they already hold.
"""

from splitfire.engine.policy import Policy
from splitfire.engine.residents import Residents
from splitfire.engine.sequence import Sequence
from splitfire.engine.step import Step
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.kv.spec import CacheGroup

# Prompts are not cut finer than this to fill stages: each step reads all the weights again.
_MIN_SHARE_TOKENS = 64


class Scheduler:
    """Call `schedule` and start the plan, while fewer steps than stages are in flight. As each ends, call `commit`,
    then give each sampled sequence that is still running its next token, or remove it.

    An empty plan stays empty until a sequence is added, resumed or removed, or a step or a copy ends.
    """

    def __init__(
        self,
        pool: BlockPool,
        groups: tuple[CacheGroup, ...],
        policy: Policy,
        max_num_seqs: int,
        stages: int,
        max_outputs: int = 0,
    ) -> None:
        # With no more sequences than tokens, those that decode can never leave a prompt without any.
        self.max_num_seqs = min(max_num_seqs, policy.step_tokens)
        self.residents = Residents(pool, groups, self.max_num_seqs)
        self._flights = self.residents.flights
        self._max_outputs = max(max_outputs, self.max_num_seqs)
        self._pool = pool
        self._policy = policy
        self._stages = stages
        self._rested = True  # nothing was in flight after the last call
        self._last_alone = False  # the last step was that of a sequence that runs alone

    def schedule(self) -> Step:
        step = Step()
        self.residents.provide(step)
        streams, prompts, loners = self._runnable()
        if loners or self._last_alone:
            self._isolate(streams, prompts, loners, step)
        else:
            self._fill(streams, prompts, self._stages, step)
        if step.sequences:
            self._flights.append(step)
            self._last_alone = step.alone
        self._rested = not self._flights
        return step

    def commit(self, step: Step) -> None:
        self.residents.commit(step)
        if step.alone and step.sampled and step.sampled[0].tables:
            step.sampled[0].alone = False

    def _runnable(self) -> tuple[list[Sequence], list[Sequence], list[Sequence]]:
        """Those with one token to compute, those with more, and all that have yet to run alone."""
        streams, prompts, loners = [], [], []
        for sequence in self.residents.running:
            pending = len(sequence.token_ids) - sequence.scheduled
            if sequence.alone:
                loners.append(sequence)
            if pending == 1 and sequence.scheduled < sequence.room:
                streams.append(sequence)
            elif pending > 1 and sequence.computed >= sequence.stored_position and sequence.sees(sequence.computed):
                prompts.append(sequence)
        return streams, prompts, loners

    def _isolate(self, streams: list[Sequence], prompts: list[Sequence], loners: list[Sequence], step: Step) -> None:
        """Empties the pipeline for the oldest loner. Streams and older prompts get every other step.

        Younger prompts wait. An older one may hold pages that the loner needs, and cannot be preempted for it.
        """
        ready = [sequence for sequence in loners[:1] if sequence in streams or sequence in prompts]
        streams, prompts = ([sequence for sequence in kind if not sequence.alone] for kind in (streams, prompts))
        if self._flights and (ready or self._last_alone):
            return
        if not ready:
            self._fill(streams, prompts, self._stages, step)
            return
        elders = [sequence for sequence in prompts if sequence.arrival < ready[0].arrival]
        if (streams or elders) and self._last_alone:
            self._fill(streams, elders, 1, step)
        if not step.sequences:
            self._fill([], ready, 1, step)
            step.alone = bool(step.sequences)
        if not step.sequences:
            self._fill(streams, elders, 1, step)

    def _fill(self, streams: list[Sequence], prompts: list[Sequence], stages: int, step: Step) -> None:
        streams = streams[: self._stream_share(len(streams), stages)] if stages > 1 else streams
        free_tokens = self._policy.step_tokens - len(streams)
        if prompts:
            free_tokens -= self._policy.prompt_tokens_beside_decoding
        spare = max(min(free_tokens, self._max_outputs - len(streams) - len(prompts)), 0)
        for sequence in streams:
            drafts = self._draftable(sequence, spare) if sequence.draft else 0
            step.add(sequence, 1, drafts)
            spare -= drafts
        step.streams = len(step.sequences)
        if not prompts:
            return
        budget, writers = self._prompt_budget(prompts, stages, step), self.residents.writers()
        for sequence in prompts:
            start = sequence.scheduled
            # The workspace has a row of logits for each sequence that can run. A scored prompt takes the spare ones.
            with_rows = max(sequence.first_output - start, 0) + self._max_outputs - len(step.plan.output_rows)
            wanted = min(budget, self._policy.chunk_tokens, sequence.pending, with_rows)
            tokens = self._writable(sequence, wanted, writers) if wanted else 0
            if tokens:
                step.add(sequence, tokens)
                for index in range(start // BLOCK_TOKENS, blocks_for(start + tokens)):
                    step.writers.update(dict.fromkeys(sequence.pages_at(index), sequence))
                writers.update(step.writers)
                budget -= tokens
            if not budget or tokens == self._policy.chunk_tokens:
                return  # long prompts take turns: side by side, each would finish as late as the last

    def _draftable(self, sequence: Sequence, spare: int) -> int:
        """A draft is shorter than a block, so it needs at most one more."""
        start, drafts = sequence.scheduled + 1, min(len(sequence.draft), spare)
        if start + drafts > sequence.room:
            self.residents.lend(sequence, sequence.room // BLOCK_TOKENS)
        return min(drafts, sequence.room - start)

    def _stream_share(self, ready: int, stages: int) -> int:
        """Within one round of the pipeline, the steps' numbers of streams come to differ by at most one."""
        share, odd = divmod(ready + sum(step.streams for step in self._flights), stages)
        return share + (sum(step.streams > share for step in self._flights) < odd)

    def _prompt_budget(self, prompts: list[Sequence], stages: int, step: Step) -> int:
        policy = self._policy
        budget = policy.opening_tokens if self._rested else policy.step_tokens
        if step.streams or any(flight.streams for flight in self._flights):
            budget = min(policy.step_tokens - step.streams, policy.prompt_tokens_beside_decoding)
        tokens = sum(sequence.pending for sequence in prompts) + sum(flight.prompt_tokens for flight in self._flights)
        return min(budget, max(-(-tokens // stages), _MIN_SHARE_TOKENS))

    def _writable(self, sequence: Sequence, tokens: int, writers: dict[int, Sequence | None]) -> int:
        """Cuts a run short of the first block that has no pages, has another writer, or is filled."""
        start = sequence.scheduled
        for index in range(start // BLOCK_TOKENS, blocks_for(start + tokens)):
            if index * BLOCK_TOKENS < sequence.room or self.residents.lend(sequence, index):
                pages = sequence.pages_at(index)
                is_taken = any(writers.get(page, sequence) is not sequence for page in pages)
                if not is_taken and not all(map(self._pool.is_filled, pages)):
                    continue
            return max(index * BLOCK_TOKENS - start, 0)
        return tokens
