from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.kv.block_pool import BlockPool


def cache_chain(pool, keys):
    pages = pool.acquire(keys)
    for page, key in zip(pages, keys, strict=True):
        pool.fill(page, key)
    pool.release(pages)
    return pages


def test_blank_pages_go_first_then_untouched_ones_then_cached_tails():
    pool = BlockPool(8)
    assert cache_chain(pool, [b"a", b"ab"]) == [0, 1]
    assert cache_chain(pool, [b"x", b"xy"]) == [2, 3]
    pool.release([pool.allocate(), pool.allocate()])
    assert cache_chain(pool, [b"a", b"ab"]) == [0, 1]
    assert [pool.allocate() for _ in range(8)] == [4, 5, 6, 7, 3, 2, 1, 0]
    assert (pool.free, pool.cached, pool.in_use) == (0, 0, 8)


def test_making_room_for_a_chain_never_evicts_part_of_it():
    pool = BlockPool(2)
    [tail] = cache_chain(pool, [b"ab"])
    cache_chain(pool, [b"x"])
    pages = pool.acquire([b"a", b"ab"])
    assert pages[1] == tail
    assert [pool.is_filled(page) for page in pages] == [False, True]


def test_a_second_copy_of_a_block_is_not_cached():
    pool = BlockPool(4)
    [first] = cache_chain(pool, [b"a"])
    second = pool.allocate()
    pool.fill(second, b"a")
    pool.release([second])
    assert (pool.cached, pool.acquire([b"a"])) == (1, [first])


def test_a_page_drains_once_only_copies_hold_it():
    pool = BlockPool(1)
    pages = [pool.allocate()]
    pool.pin(pages)
    assert not pool.draining_pages()
    pool.release(pages)
    assert pool.draining_pages() and pool.free == 0
    pool.unpin(pages)
    assert not pool.draining_pages() and pool.free == 1


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 10), st.lists(st.tuples(st.text("ab", min_size=1, max_size=5), st.integers(0, 5)), max_size=50))
def test_pages_hold_what_their_keys_say_and_all_come_back(num_pages, actions):
    """A word is a chain, whose keys are its prefixes. The number says how much to fill, or which chain to release."""
    pool, held, content = BlockPool(num_pages), [], {}
    for word, number in actions:
        keys = [word[: end + 1].encode() for end in range(len(word))]
        cost, free = sum(not pool.is_held(key) for key in keys), pool.free
        if cost > free:
            if held:
                pool.release(held.pop(number % len(held))[1])
            continue
        pages = pool.acquire(keys)
        assert pool.free == free - cost
        filled = [pool.is_filled(page) for page in pages]
        assert filled == sorted(filled, reverse=True), "a tail outlived its head"
        for index, (page, key) in enumerate(zip(pages, keys, strict=True)):
            if filled[index]:
                assert content[page] == key
            else:
                content[page] = key if index < number else None
                if index < number:
                    pool.fill(page, key)
        held.append((keys, pages))
        meanings = {(page, key) for keys, pages in held for key, page in zip(keys, pages, strict=True)}
        assert set(Counter(page for page, _ in meanings).values()) == {1}, "one page, two blocks"
        assert len(meanings) == len({key for _, key in meanings}) == pool.in_use
    for _, pages in held:
        pool.release(pages)
    assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(num_pages))
