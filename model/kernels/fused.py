"""These plain torch kernels avoid the large temporary tensors that the reference kernels make."""

import torch
from torch import Tensor
from torch.nn import functional as F

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import activate, cast, upcast

QUERY_BLOCK = 64
DEVICE_QUERY_BLOCK = 512
# torch's causal CPU kernel skips masked keys only 512 at a time, so for short inputs our blocks do less work.
CPU_BLOCKED_KEYS = 768


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, state: Tensor | None) -> WithState:
    # One pass for each tap keeps channels last. conv1d would need the input transposed, and the output back.
    batch, time, channels = x.shape
    past = weight.size(1) - 1
    padded = torch.cat([x.new_zeros(batch, past, channels) if state is None else state, x], 1)
    taps = upcast(weight).T.contiguous()
    if time == 1:
        y = (padded * taps).sum(1, keepdim=True)
    else:
        y = x * taps[past]
        for tap in range(past):
            y.addcmul_(padded[:, tap : tap + time], taps[tap])
    if bias is not None:
        y += bias
    return cast(activate(y, activation), x.dtype), padded[:, time:].clone()


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, key_mask: Tensor | None, dropout: float
) -> Tensor:
    heads, time, keys = q.size(1), q.size(2), k.size(2)
    window = min(window or keys, keys)
    plain = key_mask is None and window == keys
    if plain and time == 1:
        return _grouped_attention(q, k, v, None, dropout, scale)
    if plain and time == keys and not (q.is_cpu and QUERY_BLOCK < keys <= CPU_BLOCKED_KEYS):
        if q.is_cuda and q.dtype.itemsize > 2:
            # Only flash attention, which needs 16 bits, and the kernel that builds every score take grouped keys there.
            k, v = (each.repeat_interleave(heads // each.size(1), 1) for each in (k, v))
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=heads > k.size(1))

    # Each block of queries meets only the keys that its windows cover. All their masks are cut from one band.
    block = min(QUERY_BLOCK if q.is_cpu else DEVICE_QUERY_BLOCK, time)
    width = window - 1 + block
    distance = torch.arange(width - block, width, device=q.device)[:, None] - torch.arange(width, device=q.device)
    band = q.new_zeros(block, width).masked_fill_((distance < 0) | (distance >= window), -torch.inf)
    outputs = []
    for start, q_b in zip(range(keys - time, keys, block), torch.split(q, block, 2), strict=True):
        size, behind = q_b.size(2), min(start, window - 1)
        span, columns = slice(start - behind, start + size), slice(width - block - behind, width - block + size)
        bias = band[:size, columns]
        if key_mask is not None:
            bias = bias.masked_fill(~key_mask[:, None, None, span] & (distance[:size, columns] != 0), -torch.inf)
        outputs.append(_grouped_attention(q_b, k[:, :, span], v[:, :, span], bias, dropout, scale).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _grouped_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, scale: float) -> Tensor:
    """Treat the heads of a group as extra queries, so that the group's keys are read once."""
    batch, heads, _, size = q.shape
    groups = k.size(1)
    mask = None if bias is None else bias.tile(heads // groups, 1)
    y = F.scaled_dot_product_attention(q.reshape(batch, groups, -1, size), k, v, mask, dropout, scale=scale)
    return y.reshape(batch, heads, -1, v.size(3))


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, layer_1: Tensor, layer_2: Tensor, activation: str, gated: bool
) -> Tensor:
    """Tokens are sorted by expert, so that each expert in use runs once, on neighbouring rows."""
    ranked, order = chosen.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in torch.unique_consecutive(ranked, return_counts=True))
    tokens = torch.split(order // chosen.size(1), counts)
    shares = torch.split(upcast(weights).flatten()[order, None], counts)
    # Indexing the stack once for each expert would give each of them a gradient the size of the whole stack.
    first, second = layer_1.unbind(), layer_2.unbind()
    y = torch.zeros_like(upcast(x))
    for expert, rows, share in zip(used, tokens, shares, strict=True):
        inner = activate(F.linear(cast(x[rows], layer_1.dtype), first[expert]), activation, gated)
        y.index_add_(0, rows, cast(F.linear(cast(inner, layer_2.dtype), second[expert]) * share, y.dtype))
    return cast(y, x.dtype)
