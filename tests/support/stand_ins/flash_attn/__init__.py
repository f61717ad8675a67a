"""Stands in for flash-attn 2.8: its documented results, and the checks that its `mha_varlen_fwd` makes."""

import torch

calls = []  # the queries and the keys of each


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    (rows, heads, width), (keys, kv_heads, _) = q.shape, k.shape
    ends = (cu_seqlens_q, cu_seqlens_k)
    for holds, rule in (
        (q.dtype in (torch.float16, torch.bfloat16) and k.dtype == v.dtype == q.dtype, "one 16-bit type"),
        (all(each.dtype == torch.int32 and each.is_contiguous() for each in ends), "contiguous int32 lengths"),
        (len({each.device for each in (q, k, v, *ends)}) == 1, "one device"),
        (all(each.stride(-1) == 1 for each in (q, k, v)), "contiguous heads"),
        (cu_seqlens_q.shape == cu_seqlens_k.shape == (cu_seqlens_q.numel(),) and len(cu_seqlens_q) > 1, "a batch"),
        (width <= 256 and width % 8 == 0, "heads of up to 256, in eights"),
        (heads % kv_heads == 0, "whole groups of heads"),
        (k.shape == v.shape == (keys, kv_heads, width), "keys and values as wide as the queries"),
        (type(max_seqlen_q) is type(max_seqlen_k) is type(window_size[0]) is int and dropout_p == 0, "plain numbers"),
        # The real one does not check these, and reads the wrong memory.
        (all(each.data_ptr() % 16 == each.stride(0) % 8 == each.stride(1) % 8 == 0 for each in (q, k, v)), "alignment"),
        ([(each[0], each[-1]) for each in ends] == [(0, rows), (0, keys)], "lengths that add up"),
        (cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k, "true maxima"),
    ):
        if not holds:
            raise RuntimeError(f"flash-attn needs {rule}")
    calls.append((rows, keys))
    left, right = window_size[0], 0 if causal else window_size[1]
    results = []
    parts = zip(
        q.split(cu_seqlens_q.diff().tolist()), *(x.split(cu_seqlens_k.diff().tolist()) for x in (k, v)), strict=True
    )
    for queries, *stored in parts:
        own_keys, own_values = (each.float().repeat_interleave(heads // kv_heads, 1) for each in stored)
        scores = torch.einsum("qhw,khw->hqk", queries.float(), own_keys) * (softmax_scale or width**-0.5)
        # The last query lines up with the last key.
        ahead = (torch.arange(len(own_keys)) - torch.arange(len(own_keys) - len(queries), len(own_keys))[:, None]).to(
            q.device
        )
        hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
        results.append(torch.einsum("hqk,khw->qhw", scores.masked_fill(hidden, -torch.inf).softmax(-1), own_values))
    return torch.cat(results).to(q.dtype)
