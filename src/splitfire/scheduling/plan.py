"""What the scheduler hands the runner: one step's work, as flat lists of integers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepPlan:
    """Each sequence contributes one run of consecutive tokens. A page holds one block of a sequence's KV."""

    token_ids: list[int] = field(default_factory=list)  # every run, end to end
    starts: list[int] = field(default_factory=list)  # [sequence] the position of its first token
    lengths: list[int] = field(default_factory=list)  # [sequence] how many tokens it has in this step
    page_ids: list[int] = field(default_factory=list)  # every sequence's pages from position 0, end to end
    page_counts: list[int] = field(default_factory=list)  # [sequence] how many of page_ids are its own
    output_rows: list[int] = field(default_factory=list)  # ascending indices into token_ids that need logits
