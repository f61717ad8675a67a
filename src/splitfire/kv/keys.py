"""Content addresses of KV blocks: equal keys mean equal bytes, in any process."""

import struct
from collections.abc import Sequence

from blake3 import blake3

BLOCK_TOKENS = 32
SNAPSHOT_INTERVAL_TOKENS = 2048  # a recurrent state is kept at each multiple, which bounds the work after a failover
# CPU and GPU kernels version their numerics apart. A new version orphans every block that its kind of kernels stored,
# so it changes only to correct a wrong result, or with the layout of a stored block, which changes both.
CPU_NUMERICS = "2"
GPU_NUMERICS = "gpu 3"


def digest(*fields: bytes) -> bytes:
    """Hashes a list of fields. Each is tagged with its length, so that no two lists hash alike."""
    return blake3(b"".join(struct.pack("<Q", len(field)) + field for field in fields)).digest()


def cache_root(weights_digest: str, config_digest: str, kv_dtype: str, numerics: str = CPU_NUMERICS) -> bytes:
    """Covers all that decides a block's bytes, but its tokens."""
    return digest(*(field.encode() for field in (weights_digest, config_digest, kv_dtype, numerics)))


def chain_start(root: bytes, namespace: bytes) -> bytes:
    """Returns the key that stands as the parent of a sequence's first block."""
    return digest(b"namespace", root, namespace)


def block_key(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Returns the key of a full block, or of a partial one, which is no block's parent."""
    return digest(b"block", parent, struct.pack(f"<{len(token_ids)}i", *token_ids))


def group_key(key: bytes, group: int) -> bytes:
    """Returns a block's key in one KV group. The chain's own keys are those of group 0, which a gateway looks up."""
    return digest(b"group", key, struct.pack("<I", group)) if group else key


def full_block_keys(parent: bytes, token_ids: Sequence[int]) -> list[bytes]:
    keys = []
    for end in range(BLOCK_TOKENS, len(token_ids) + 1, BLOCK_TOKENS):
        parent = block_key(parent, token_ids[end - BLOCK_TOKENS : end])
        keys.append(parent)
    return keys


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
