"""What a gateway finds in several real stores, after a worker's client has filled them."""

import asyncio
from contextlib import ExitStack, closing

from splitfire.config import MIB, Transport
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.services.gateway.store import Stores
from support.store import made_up_chain, running_store, write


def test_it_finds_what_was_written_before_a_join_and_all_but_a_dead_stores_share():
    blocks = made_up_chain("gateway", 163)
    keys = [block.key for block in blocks]

    async def check(running):
        stores = Stores([store.address for store in running], lambda: None)
        following = asyncio.create_task(stores.follow())

        async def finds(expected, responsive):
            for _ in range(1500):
                found = await stores.find([*keys, b"absent"])
                if found == expected and len(stores.responsive()) == responsive:
                    break
                await asyncio.sleep(0.02)
            assert (found, stores.capacity_bytes()) == (expected, 16 * MIB * responsive)

        await finds([True] * len(keys) + [False], 3)
        kept = [bool(running[1].lookup([block])) for block in blocks]
        assert 0 < sum(kept) < len(keys)
        running[0].kill()
        await finds([*kept, False], 2)
        following.cancel()

    with ExitStack() as held:
        running = [held.enter_context(running_store(memory_bytes=16 * MIB)) for _ in range(3)]
        cluster = held.enter_context(closing(StoreCluster([store.address for store in running[:2]], Transport.AUTO)))
        assert cluster.connect(30)
        write(cluster, blocks)
        asyncio.run(check(running))
