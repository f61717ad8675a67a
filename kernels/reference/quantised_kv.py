"""Defines the 8-bit KV cache. One head of a token is its codes, then an fp32 scale for each of its two parts.

A part's scale takes its largest magnitude to the largest code. So a token's bytes depend on that token alone.
"""

import torch
from torch import Tensor

from splitfire.config import KvCacheDtype
from splitfire.kv.spec import KvShape

_LARGEST = torch.finfo(torch.bfloat16).max
_LEAST_PEAK = 2.0**-60
_LEAST_NORMAL_E4M3 = 2.0**-6
_CODES = {KvCacheDtype.INT8: (torch.int8, 127), KvCacheDtype.FP8: (torch.float8_e4m3fn, 448)}


def quantise_tokens(tokens: Tensor, shape: KvShape) -> Tensor:
    """Turns fp32 [..., stored_dim] into bytes.

    Scales are always finite. An e4m3 code is never zero or subnormal, so that kernels can widen it by moving its bits.
    """
    dtype, largest_code = _CODES[shape.dtype]
    parts = tokens.nan_to_num(-_LARGEST).clamp(-_LARGEST, _LARGEST).split_with_sizes(shape.part_dims, -1)
    scales = [part.abs().amax(-1, keepdim=True).clamp(min=_LEAST_PEAK) / largest_code for part in parts]
    scaled = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], -1)
    codes = scaled.round() if dtype == torch.int8 else scaled.abs().clamp(min=_LEAST_NORMAL_E4M3).copysign(scaled)
    return torch.cat((codes.to(dtype).view(torch.uint8), torch.cat(scales, -1).view(torch.uint8)), -1)


def dequantise_tokens(stored: Tensor, shape: KvShape) -> Tensor:
    codes = stored[..., : shape.stored_dim].view(_CODES[shape.dtype][0]).float()
    scales = stored[..., shape.stored_dim :].flatten().clone().view(torch.float32).view(*codes.shape[:-1], 2)
    return codes * scales.repeat_interleave(torch.tensor(shape.part_dims), -1)
