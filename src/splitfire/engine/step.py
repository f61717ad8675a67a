"""A step as the scheduler and the engine see it: the plan, and whose it is."""

from dataclasses import dataclass, field

from splitfire.engine.plan import StepPlan
from splitfire.engine.sequence import Sequence
from splitfire.kv.client.pages import Block


@dataclass(frozen=True, slots=True)
class Fetch:
    """Blocks to read from the store. Their pages are pinned until `Scheduler.fetched`."""

    sequence: Sequence
    blocks: list[Block]


@dataclass(eq=False, slots=True)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # those of the plan, in its order
    sampled: list[Sequence] = field(default_factory=list)  # those whose run reaches their last token
    outputs: list[int] = field(default_factory=list)  # [sequence] how many of its run's last tokens get logits
    fetches: list[Fetch] = field(default_factory=list)  # to start beside the step
    preempted: list[Sequence] = field(default_factory=list)

    # The scheduler's own.
    streams: int = 0  # how many of the sequences decode; they come first
    alone: bool = False
    writers: dict[int, Sequence] = field(default_factory=dict)  # by page; a stream's own is never shared
    pinned: list[int] = field(default_factory=list)  # the pages of sequences that have stopped since it began

    @property
    def prompt_tokens(self) -> int:
        return len(self.plan.token_ids) - self.streams - sum(self.plan.drafts)

    def add(self, sequence: Sequence, tokens: int, drafts: int = 0) -> None:
        """Its next tokens, then so much of its draft. That counts as scheduled only once it has proved right."""
        start = sequence.scheduled
        sequence.scheduled = end = start + tokens
        sequence.steps += 1
        outputs = min(max(end - sequence.first_output, 0), tokens) + drafts
        self.plan.add(sequence.tables, start, sequence.token_ids[start:end] + sequence.draft[:drafts], outputs, drafts)
        self.sequences.append(sequence)
        self.outputs.append(outputs)
        if end == len(sequence.token_ids):
            self.sampled.append(sequence)
