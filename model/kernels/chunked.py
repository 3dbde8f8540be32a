"""These kernels use attention-like matrix products within a chunk of steps, and carry a state between chunks."""

import torch
from torch import Tensor

from blockport.model.kernels import reference
from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import upcast, without_autocast

CHUNK = 64
# With a decay for each key channel, a chunk holds chunk x chunk x key decays.
PER_CHANNEL_CHUNK = 16
# A decay below exp(-50) is lost in rounding, and going lower only yields subnormal numbers, which are slow.
LOG_DECAY_FLOOR = -50.0


def ssd_scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    x, log_decay, B, C = map(upcast, (x, log_decay, B, C))
    batch, time, heads, size = x.shape
    groups, n = B.shape[2:]
    S = x.new_zeros(batch, heads, size, n) if state is None else state
    # All heads of a group meet B and C in one product, with the state as [batch, group, head x p, n].
    grouped = (batch, groups, -1, n)
    with without_autocast(x):
        if time == 1:
            S = (S * log_decay.exp().view(batch, heads, 1, 1)).reshape(grouped)
            S = S.addcmul_(x.reshape(batch, groups, -1, 1), B.transpose(1, 2))
            return (C.transpose(1, 2) @ S.mT).view(x.shape), S.view(batch, heads, size, n)
        ys = []
        for x_c, log_decay_c, B_c, C_c in _chunks(CHUNK, x, log_decay[..., None], B, C):
            from_start, between, to_end = _decays(log_decay_c)
            scores = (C_c @ B_c.mT).tril()[:, :, None] * torch.unflatten(between[..., 0], 1, (groups, -1))
            recalled = torch.unflatten(C_c @ S.reshape(grouped).mT, 3, (-1, size)).transpose(2, 3).flatten(1, 2)
            ys.append((scores.flatten(1, 2) @ x_c).addcmul_(recalled, from_start).transpose(1, 2))
            written = (x_c * to_end).mT.reshape(batch, groups, -1, x_c.size(2)) @ B_c
            S = torch.addcmul(written.view(S.shape), S, from_start[:, :, -1:])
    return torch.cat(ys, 1), S


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None) -> WithState:
    """Solve a triangular system per chunk, since each update u = beta (v - Sᵀk) depends on the earlier ones."""
    if q.size(1) == 1:
        return reference.delta_rule(q, k, v, log_decay, beta, state)
    q, k, v, log_decay, beta = map(upcast, (q, k, v, log_decay, beta))
    S = v.new_zeros(k.size(0), k.size(2), k.size(3), v.size(3)) if state is None else state
    per_channel = log_decay.size(3) > 1
    chunk = PER_CHANNEL_CHUNK if per_channel else CHUNK
    outputs = []
    with without_autocast(q):
        for q_c, k_c, v_c, log_decay_c, beta_c in _chunks(chunk, q, k, v, log_decay, beta[..., None]):
            from_start, between, to_end = _decays(log_decay_c)
            if per_channel:
                qk, kk = (torch.stack([q_c, k_c], 3) @ (between * k_c[:, :, None]).mT).unbind(3)
            else:
                qk, kk = (each @ k_c.mT * between[..., 0] for each in (q_c, k_c))
            errors = beta_c * (v_c - (k_c * from_start) @ S)
            u = torch.linalg.solve_triangular((beta_c * kk).tril(-1), errors, upper=False, unitriangular=True)
            outputs.append(((q_c * from_start) @ S + qk.tril() @ u).transpose(1, 2))
            S = torch.addcmul((k_c * to_end).mT @ u, S, from_start[:, :, -1, :, None])
    return torch.cat(outputs, 1), S


def _chunks(size: int, *sequences: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Split each [batch, time, head, d] sequence into chunks of [batch, head, time, d]."""
    return zip(*(torch.split(each.transpose(1, 2), size, 2) for each in sequences), strict=True)


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the decays from the chunk's start to t, from s to t ([..., t, s, d]), and from t to the end.

    Where s is after t the decay is 1, and the caller masks it.
    """
    # Differences of long sums would lose small decays after large ones, so the sum is held as a value and its error.
    exact = log_decay.clamp(min=LOG_DECAY_FLOOR).cumsum(-2, dtype=torch.float64).contiguous()
    total = exact.to(log_decay.dtype)
    error = (exact - total).detach().to(log_decay.dtype)
    between = (total.unsqueeze(-2) - total.unsqueeze(-3)).add_(error.unsqueeze(-2)).sub_(error.unsqueeze(-3))
    between = between.clamp(LOG_DECAY_FLOOR, 0).exp_()
    return total.clamp(min=LOG_DECAY_FLOOR).exp_(), between, between[..., -1, :, :]
