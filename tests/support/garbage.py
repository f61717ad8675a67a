"""Fills a page as it is allocated, so that reading what nobody has written changes the result."""

import numpy as np

from splitfire.kv.keys import BLOCK_TOKENS

_RANDOM = np.random.default_rng(0)


def fill_with_garbage(runner, pool, page):
    """The values are random, of either sign, and from 1e4 to 1e9 in bf16 and in fp32."""
    groups = zip(runner.cache_groups, runner.group_pages, strict=True)
    pages = max((pages for group, pages in groups if group.pool == pool), key=lambda pages: len(pages.own_units))
    if pages.own_units:
        block = _RANDOM.integers(256, size=(len(pages.own_units), pages.unit_bytes(BLOCK_TOKENS)), dtype=np.uint8)
        block[:, 1::2] = (block[:, 1::2] & 0x87) + 0x47
        pages.copier.import_page(page, BLOCK_TOKENS, block)
