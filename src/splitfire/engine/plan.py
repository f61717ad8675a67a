"""What the scheduler hands the runner: one step's work, as flat lists of integers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from splitfire.engine.sequence import Table
from splitfire.kv.keys import blocks_for


@dataclass(frozen=True)
class StepPlan:
    """Each sequence contributes one run of consecutive tokens, and a page table for each KV group.

    A page holds one block of one group. A table ends with the run's last block, and leaves out the blocks that lie
    before the window of the run's first token.
    """

    token_ids: list[int] = field(default_factory=list)  # every run, end to end
    starts: list[int] = field(default_factory=list)  # [sequence] the position of its first token
    lengths: list[int] = field(default_factory=list)  # [sequence] how many tokens it has in this step
    page_ids: list[int] = field(default_factory=list)  # every table, end to end
    page_counts: list[int] = field(default_factory=list)  # [sequence * groups + group] the length of each table
    output_rows: list[int] = field(default_factory=list)  # ascending indices into token_ids that need logits
    drafts: list[int] = field(default_factory=list)  # [sequence] how many of its last tokens are only guesses

    @property
    def has_prompts(self) -> bool:
        return len(self.token_ids) - sum(self.drafts) > len(self.lengths)

    def add(self, tables: list[Table], start: int, token_ids: list[int], outputs: int, drafts: int) -> None:
        """A run, whose last `outputs` tokens get logits."""
        self.token_ids.extend(token_ids)
        self.starts.append(start)
        self.lengths.append(len(token_ids))
        self.drafts.append(drafts)
        self.output_rows.extend(range(len(self.token_ids) - outputs, len(self.token_ids)))
        for table in tables:
            first = table.group.first_block(start) if table.group.window else 0
            pages = table.pages[first - table.first : blocks_for(start + len(token_ids)) - table.first]
            self.page_ids.extend(pages)
            self.page_counts.append(len(pages))

    def tables(self) -> Iterator[tuple[int, int, int, list[int]]]:
        """Each table's group, sequence, first block and pages."""
        groups, offset = len(self.page_counts) // max(len(self.starts), 1), 0
        for index, count in enumerate(self.page_counts):
            sequence, group = divmod(index, groups)
            first = max(blocks_for(self.starts[sequence] + self.lengths[sequence]) - count, 0)
            yield group, sequence, first, self.page_ids[offset : offset + count]
            offset += count
