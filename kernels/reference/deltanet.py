"""The Gated DeltaNet operation, one token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from splitfire.kernels.batch import NO_PAGE, STATE_SNAPSHOT, STATE_SOURCE, STATE_TARGET
from splitfire.kernels.deltanet import L2_NORM_EPS, STRIP, DeltaNetCall, DeltaNetHead


def gated_deltanet(call: DeltaNetCall) -> None:
    head, row_set, pages = call.head, call.q.row_set, call.cache.data[:, call.layer]
    heads, widths = call.q.data.shape[1], [head.key_dim, head.key_dim, head.values_dim]
    by_value_head = (heads, head.value_heads, -1)
    parts = call.conv_weight.view(head.conv_taps, -1).split([heads * width for width in widths], 1)
    taps = torch.cat([part.view(head.conv_taps, heads, -1) for part in parts], 2).transpose(0, 1)
    for row in range(row_set.count[0]):
        if row == 0 or row_set.sequences[row] != row_set.sequences[row - 1]:
            source = call.state_pages[row, STATE_SOURCE]
            history, state = _unpacked(head, torch.zeros_like(pages[0]) if source == NO_PAGE else pages[source])
        inputs = torch.cat([call.q.data[row], call.k.data[row], call.v.data[row]], 1)
        window = torch.cat([history, inputs[:, None]], 1)
        history = window[:, 1:]
        q, k, v = torch.split(silu((window * taps).sum(1)), list(widths), 1)
        q, k = (_l2_norm(each)[:, None, :, None] for each in (q, k))
        time_step = softplus(call.a.data[row].flatten() + call.dt_bias)
        state = state * torch.exp(-call.a_log.exp() * time_step).view(*by_value_head, 1)
        delta = call.b.data[row].sigmoid()[..., None] * (v.view(by_value_head) - (k * state).sum(2))
        state = state + k * delta[:, :, None]
        out = rms_norm((q * state).sum(2) * head.key_dim**-0.5, [head.value_dim], call.norm_weight, call.norm_eps)
        call.out.data[row] = out.flatten(1) * silu(call.z.data[row])
        for page in call.state_pages[row, [STATE_TARGET, STATE_SNAPSHOT]]:
            if page != NO_PAGE:
                pages[page] = _packed(head, history, state)


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + L2_NORM_EPS)


def _unpacked(head: DeltaNetHead, page: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the history, [key head, tap, channel], and the matrices, [key head, value head, key_dim, value_dim]."""
    history = page[:, : head.history_values].view(len(page), head.conv_taps - 1, head.channels)
    strips = page[:, head.history_values :].view(len(page), head.value_heads, head.strips, head.key_dim, STRIP)
    return history, strips.transpose(2, 3).flatten(3)[..., : head.value_dim].contiguous()


def _packed(head: DeltaNetHead, history: Tensor, state: Tensor) -> Tensor:
    strips = pad(state, (0, -head.value_dim % STRIP)).view(*state.shape[:3], head.strips, STRIP).transpose(2, 3)
    return torch.cat([history.flatten(1), strips.flatten(1)], 1)
