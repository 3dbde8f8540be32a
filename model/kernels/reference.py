"""These functions define each kernel as plainly as possible, and the other back ends are tested against them.

All of them work in at least float32. The three recurrences also return their output and state that wide, and the
other kernels return their input's type. A state of None is all zeros. No kernel changes its arguments.
Wherever heads or channels share a group, the members of a group are neighbours.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import activate, upcast


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, state: Tensor | None) -> WithState:
    """x is [batch, time, channel], weight is [channel, tap], and state holds the last tap - 1 steps of x."""
    batch, time, channels = x.shape
    taps = weight.size(1)
    padded = torch.cat([x.new_zeros(batch, taps - 1, channels) if state is None else state, x], 1)
    y = (upcast(padded).unfold(1, taps, 1) * upcast(weight)).sum(-1)
    if bias is not None:
        y = y + bias
    return activate(y, activation).to(x.dtype), padded[:, time:].clone()


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """Each step computes s = exp(dt A) s + dt x B, and y = s C.

    x, dt: [batch, time, channel]; A: [channel, n]; B, C: [batch, time, group, n]; state: [batch, channel, n].
    """
    x, dt, A, B, C = map(upcast, (x, dt, A, B, C))
    s = x.new_zeros(x.size(0), *A.shape) if state is None else state
    repeats = x.size(2) // B.size(2)
    ys = []
    for x_t, dt_t, B_t, C_t in _steps(x[..., None], dt[..., None], B, C):
        s = torch.exp(dt_t * A) * s + dt_t * x_t * B_t.repeat_interleave(repeats, 1)
        ys.append((s * C_t.repeat_interleave(repeats, 1)).sum(-1))
    return torch.stack(ys, 1), s


def ssd_scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """Each step computes S = exp(log_decay) S + x Bᵀ, and y = S C.

    x: [batch, time, head, p]; log_decay, at most 0: [batch, time, head]; B, C: [batch, time, group, n];
    state: [batch, head, p, n].
    """
    x, log_decay, B, C = map(upcast, (x, log_decay, B, C))
    batch, _, heads, size = x.shape
    B, C = (each.repeat_interleave(heads // each.size(2), 2) for each in (B, C))
    S = x.new_zeros(batch, heads, size, B.size(3)) if state is None else state
    ys = []
    for x_t, decay_t, B_t, C_t in _steps(x, log_decay.exp(), B, C):
        S = decay_t[..., None, None] * S + x_t[..., :, None] * B_t[..., None, :]
        ys.append((S * C_t[..., None, :]).sum(-1))
    return torch.stack(ys, 1), S


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None) -> WithState:
    """Each step computes S = exp(log_decay) S, then S += k (beta (v - Sᵀk))ᵀ, and o = Sᵀq.

    q, k: [batch, time, head, key]; v: [batch, time, head, value]; log_decay, at most 0: [batch, time, head, key or 1];
    beta: [batch, time, head]; state: [batch, head, key, value].
    """
    q, k, v, log_decay, beta = map(upcast, (q, k, v, log_decay, beta))
    S = v.new_zeros(k.size(0), k.size(2), k.size(3), v.size(3)) if state is None else state
    outputs = []
    for q_t, k_t, v_t, decay_t, beta_t in _steps(q[..., None], k[..., None], v, log_decay.exp(), beta[..., None]):
        S = decay_t[..., None] * S
        S = S + k_t * (beta_t * (v_t - (S * k_t).sum(-2)))[..., None, :]
        outputs.append((S * q_t).sum(-2))
    return torch.stack(outputs, 1), S


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, key_mask: Tensor | None, dropout: float
) -> Tensor:
    """Compute causal attention, in which the queries have the positions of the last keys.

    q: [batch, head, time, d]; k, v: [batch, group, key, d]; key_mask, false at padding: [batch, key].
    The values may have another d than the queries and keys.
    A token always sees itself, so that the output at padding is finite.
    """
    k, v = (upcast(each).repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    places = torch.arange(k.size(2), device=q.device)
    distance = places[-q.size(2) :, None] - places
    seen = (distance >= 0) & (distance < (window or k.size(2)))
    if key_mask is not None:
        seen = (seen & key_mask[:, None, None]) | (distance == 0)
    scores = (upcast(q) @ k.mT * scale).masked_fill(~seen, -torch.inf)
    return (F.dropout(scores.softmax(-1), dropout) @ v).to(q.dtype)


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, layer_1: Tensor, layer_2: Tensor, activation: str, gated: bool
) -> Tensor:
    """Sum the weighted outputs of each token's experts.

    x: [token, hidden]; chosen, weights: [token, k]; layer_1, layer_2: [expert, out, in].
    """
    y = torch.zeros_like(upcast(x))
    for expert, (first, second) in enumerate(zip(layer_1.unbind(), layer_2.unbind(), strict=True)):
        tokens, slots = torch.where(chosen == expert)
        output = activate(upcast(x[tokens]) @ upcast(first).T, activation, gated) @ upcast(second).T
        y = y.index_add(0, tokens, output * upcast(weights[tokens, slots, None]))
    return y.to(x.dtype)


def _steps(*sequences: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(each.unbind(1) for each in sequences), strict=True)
