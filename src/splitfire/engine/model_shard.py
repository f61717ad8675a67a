"""One rank's part of a model in its device's memory. The whole model is a shard too."""

from collections.abc import Sequence

from splitfire.engine.fit import Fit
from splitfire.kernels.batch import Batch
from splitfire.kv.client.pages import GroupPages
from splitfire.kv.keys import blocks_for
from splitfire.loading.loader import Weights
from splitfire.models.decoder import Decoder
from splitfire.models.shard import cache_groups


class ModelShard:
    """Holds the pools' pages, the batch's arrays, and the decoder that runs over both."""

    def __init__(self, fit: Fit, weights: Weights, pool_pages: Sequence[int]) -> None:
        shard, kernels, limits = fit.shard, fit.kernels, fit.limits
        self.pool_pages, self.cache_groups = tuple(pool_pages), cache_groups(shard.spec)
        self.page_bytes = (kernels.page_bytes(shard.kv),)  # of each pool, on this rank
        max_blocks = blocks_for(limits.context_tokens)
        self.batch = Batch(limits.tokens, limits.sequences, limits.sequences, max_blocks, len(self.cache_groups))
        cache = kernels.kv_cache(shard.kv, pool_pages[0])
        self.decoder = Decoder(shard, kernels, weights, cache, self.batch, limits.context_tokens)
        token_bytes, copier = shard.kv.stored_dim * kernels.kv_value_bytes, kernels.copier(cache)
        self.group_pages = tuple(
            GroupPages(
                copier,
                len(group.layers) * group.spec.heads,
                tuple(shard.stored_units(number)),
                token_bytes,
                0,
                shard.writes_kv,
            )
            for number, group in enumerate(self.cache_groups)
        )

    @property
    def cache_bytes(self) -> int:
        return sum(pages * size for pages, size in zip(self.pool_pages, self.page_bytes, strict=True))
