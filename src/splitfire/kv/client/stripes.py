"""Which stores a block belongs in. Gateways and workers must agree, and so must releases, or every cache goes cold."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

# Consecutive blocks that go together, by the key of the first. Longer stripes mean fewer calls, and fewer steps to
# compute what a lost store held. Shorter ones spread what follows a shared system prompt more evenly.
STRIPE_BLOCKS = 4
# A block is written to its first store. Readers also try the second, which was the first before that one joined.
CHOICES = 2


def stripe_start(index: int) -> int:
    return index - index % STRIPE_BLOCKS


def ranking(stripe: bytes, store_ids: Sequence[int]) -> list[int]:
    """Returns the positions in `store_ids` of a stripe's stores, best first, by rendezvous hashing."""
    scores = [xxh3_64_intdigest(stripe, store_id) for store_id in store_ids]
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:CHOICES]
