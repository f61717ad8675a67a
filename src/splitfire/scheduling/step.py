"""A step as the scheduler and the engine see it: the plan, and whose it is."""

from dataclasses import dataclass, field

from splitfire.scheduling.plan import StepPlan
from splitfire.scheduling.sequence import Block, Sequence
from splitfire.spec.keys import blocks_for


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
        return len(self.plan.token_ids) - self.streams

    def add(self, sequence: Sequence, tokens: int) -> None:
        plan, start = self.plan, sequence.scheduled
        sequence.scheduled = end = start + tokens
        sequence.steps += 1
        plan.token_ids.extend(sequence.token_ids[start:end])
        plan.starts.append(start)
        plan.lengths.append(tokens)
        for table in sequence.tables:
            first = table.group.first_block(start) if table.group.window else 0
            pages = table.pages[first - table.first : blocks_for(end) - table.first]
            plan.page_ids.extend(pages)
            plan.page_counts.append(len(pages))
        self.sequences.append(sequence)
        outputs = min(max(end - sequence.first_output, 0), tokens)
        plan.output_rows.extend(range(len(plan.token_ids) - outputs, len(plan.token_ids)))
        self.outputs.append(outputs)
        if end == len(sequence.token_ids):
            self.sampled.append(sequence)
