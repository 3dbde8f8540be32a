"""This selective scan takes a few steps at a time, so that its states stay in the processor's cache."""

import math

import torch
from torch import Tensor

from blockport.model.kernels import reference
from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import needs_grad, upcast, without_autocast

CPU_BLOCK_VALUES = 2**18
DEVICE_BLOCK_VALUES = 2**24


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    if needs_grad(x, dt, A, B, C, state):
        # Backward needs every step's state, which the blocked form overwrites.
        return reference.selective_scan(x, dt, A, B, C, state)
    x, dt, A, B, C = map(upcast, (x, dt, A, B, C))
    batch, time, channels = x.shape
    groups, n = B.shape[2:]
    if time == 1:
        return _step(x, dt, A, B, C, state)

    # Time goes first and channels last, [time, batch, group, n, channel], so that every loop runs over neighbours.
    # A is scaled for exp2, which on a CPU is faster than exp, and ten times so where the result underflows.
    A = (A.reshape(groups, -1, n) * math.log2(math.e)).mT.contiguous()
    inputs, dt = (each.transpose(0, 1).reshape(time, batch, groups, 1, -1) for each in (x * dt, dt))
    B, C = B.transpose(0, 1)[..., None], C.transpose(0, 1)[..., None, :]
    s = x.new_zeros(batch, *A.shape) if state is None else state.reshape(batch, groups, -1, n).mT

    values = CPU_BLOCK_VALUES if x.is_cpu else DEVICE_BLOCK_VALUES
    block = min(max(values // (batch * channels * n), 1), time)
    states, y = x.new_empty(block, batch, *A.shape), x.new_empty(inputs.shape)
    decays = torch.empty_like(states)
    steps = list(zip(states.unbind(), decays.unbind(), strict=True))
    blocks = zip(*(torch.split(each, block) for each in (dt, inputs, B, C, y)), strict=True)
    with without_autocast(x):
        for dt_b, inputs_b, B_b, C_b, y_b in blocks:
            size = dt_b.size(0)
            torch.mul(dt_b, A, out=decays[:size]).exp2_()
            torch.mul(inputs_b, B_b, out=states[:size])
            for step, decay in steps[:size]:
                s = step.addcmul_(decay, s)
            torch.matmul(C_b, states[:size], out=y_b)
            s = s.clone()
    return y.flatten(2).transpose(0, 1), s.mT.flatten(1, 2)


def _step(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """For a single token, rearranging A and the state would cost more than the step."""
    batch, _, groups, n = B.shape
    s = ((x * dt).reshape(batch, groups, -1, 1) * B.transpose(1, 2)).reshape(batch, -1, n)
    if state is not None:
        s.addcmul_((dt.mT * math.log2(math.e) * A).exp2_(), state)
    with without_autocast(x):
        return (C.transpose(1, 2) @ s.reshape(batch, groups, -1, n).mT).reshape(x.shape), s
