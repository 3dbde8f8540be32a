"""This selective scan takes a few steps at a time, so that its states stay in the processor's cache.

Inside, time goes first and channels last, [time, batch, group, n, channel], so that every loop runs over neighbours.
"""

import math
from typing import Any

import torch
from torch import Tensor

from blockport.model.kernels import reference
from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import needs_grad, upcast, without_autocast

CPU_BLOCK_VALUES = 2**18
DEVICE_BLOCK_VALUES = 2**24


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    x, dt, A, B, C = map(upcast, (x, dt, A, B, C))
    training = needs_grad(x, dt, A, B, C, state)
    # The transforms of torch.func, such as vmap, cannot follow writes into buffers.
    if training and (x.size(1) == 1 or torch._C._are_functorch_transforms_active()):
        return reference.selective_scan(x, dt, A, B, C, state)
    if x.size(1) == 1:
        return _step(x, dt, A, B, C, state)
    if state is None:
        state = x.new_zeros(x.size(0), *A.shape)
    if training:
        y, state = _ScanWithGradients.apply(x, dt, A, B, C, state)  # type: ignore[no-untyped-call]
        return y, state
    return _Blocks(x, dt, A, B, C).forward(state)


class _Blocks:
    """These are a scan's arguments, cut into blocks of steps, with room for the states and decays of one block."""

    def __init__(self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, least_steps: int = 1) -> None:
        batch, time, channels = x.shape
        self.groups, n = B.shape[2:]
        values = CPU_BLOCK_VALUES if x.is_cpu else DEVICE_BLOCK_VALUES
        self.steps = min(max(values // (batch * channels * n), least_steps), time)
        self.A = self._state_inside(A).contiguous()
        # On a CPU exp2 is faster than exp, and ten times so where the result underflows.
        self.A_for_exp2 = self.A * math.log2(math.e)
        self.inputs, self.dt = self._sequence_inside(x * dt), self._sequence_inside(dt)
        self.B, self.C = B.transpose(0, 1)[..., None], C.transpose(0, 1)[..., None, :]
        self.states = x.new_empty(self.steps, batch, *self.A.shape)
        self.decays = torch.empty_like(self.states)
        self.each_step = list(zip(self.states.unbind(), self.decays.unbind(), strict=True))
        self.blocks = [slice(start, start + self.steps) for start in range(0, time, self.steps)]

    def forward(self, state: Tensor, starts: list[Tensor] | None = None) -> WithState:
        """Run the scan, and add the state before each block to `starts`."""
        s, y = self._state_inside(state), self.inputs.new_empty(self.inputs.shape)
        with without_autocast(y):
            for block in self.blocks:
                if starts is not None:
                    starts.append(s)
                states, _ = self._run(block, s)
                torch.matmul(self.C[block], states, out=y[block])
                s = states[-1].clone()
        return _sequence_outside(y), _state_outside(s)

    def backward(self, starts: list[Tensor], d_y: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of x dt, of dt through the decays alone, and of A, B, C and the first state.

        The gradient of the state obeys the same recurrence backwards: d_s[t] = C[t] d_y[t] + decay[t + 1] d_s[t + 1].
        """
        d_y, carried = self._sequence_inside(d_y), self._state_inside(d_state)
        d_inputs, d_dt, d_B, d_C = (d_y.new_empty(each.shape) for each in (d_y, d_y, self.B, self.C))
        d_A, buffer = torch.zeros_like(self.A), torch.empty_like(self.states)
        each_step = list(zip(buffer.unbind(), self.decays.unbind(), strict=True))
        with without_autocast(d_y):
            for block, start in zip(reversed(self.blocks), reversed(starts), strict=True):
                states, decays = self._run(block, start)
                d_states = torch.mul(self.C[block].mT, d_y[block], out=buffer[: len(states)])
                for d_s, decay in reversed(each_step[: len(states)]):
                    carried = decay.mul_(d_s.add_(carried))
                carried = carried.clone()
                torch.matmul(d_y[block], states.mT, out=d_C[block])
                torch.matmul(self.inputs[block], d_states.mT, out=d_B[block].mT)
                torch.matmul(self.B[block].mT, d_states, out=d_inputs[block])
                # Each decay now holds decay d_s. Times the state before it, that is the gradient of its exponent dt A.
                decays[0].mul_(start)
                decays[1:].mul_(states[:-1])
                d_A += torch.mul(decays, self.dt[block], out=states).sum((0, 1))
                torch.sum(decays.mul_(self.A), -2, keepdim=True, out=d_dt[block])
        d_B, d_C = (each.flatten(3).transpose(0, 1) for each in (d_B, d_C))
        return *map(_sequence_outside, (d_inputs, d_dt)), _state_outside(d_A), d_B, d_C, _state_outside(carried)

    def _run(self, block: slice, s: Tensor) -> tuple[Tensor, Tensor]:
        """Fill the buffers with the states and decays of a block that starts from the state `s`."""
        dt = self.dt[block]
        decays = torch.mul(dt, self.A_for_exp2, out=self.decays[: len(dt)]).exp2_()
        states = torch.mul(self.inputs[block], self.B[block], out=self.states[: len(dt)])
        for step, decay in self.each_step[: len(dt)]:
            s = step.addcmul_(decay, s)
        return states, decays

    def _sequence_inside(self, sequence: Tensor) -> Tensor:
        return torch.unflatten(sequence.transpose(0, 1), 2, (self.groups, 1, -1))

    def _state_inside(self, state: Tensor) -> Tensor:
        return torch.unflatten(state, -2, (self.groups, -1)).mT


def _sequence_outside(sequence: Tensor) -> Tensor:
    return sequence.flatten(2).transpose(0, 1)


def _state_outside(state: Tensor) -> Tensor:
    return state.mT.flatten(-3, -2)


class _ScanWithGradients(torch.autograd.Function):
    """This keeps one state for each block, and computes the others again on the way back.

    A block has at least √time steps, so about 4√time states are held at once, where autograd would hold 2 time.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> WithState:
        starts: list[Tensor] = []
        y, last = _Blocks(x, dt, A, B, C, math.isqrt(x.size(1))).forward(state, starts)
        context.save_for_backward(x, dt, A, B, C, state, *starts)
        return y.contiguous(), last.contiguous()

    @staticmethod
    def backward(context: Any, d_y: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        x, dt, A, B, C, state, *starts = context.saved_tensors
        if torch.is_grad_enabled():  # The caller wants second derivatives, which the buffers below would lose.
            return tuple(torch.func.vjp(reference.selective_scan, x, dt, A, B, C, state)[1]((d_y, d_state)))
        d_inputs, d_dt, *others = _Blocks(x, dt, A, B, C, math.isqrt(x.size(1))).backward(starts, d_y, d_state)
        return d_inputs * dt, d_dt.addcmul_(d_inputs, x), *others


def _step(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """For a single token, rearranging A and the state would cost more than the step."""
    batch, _, groups, n = B.shape
    s = ((x * dt).reshape(batch, groups, -1, 1) * B.transpose(1, 2)).reshape(batch, -1, n)
    if state is not None:
        s.addcmul_((dt.mT * math.log2(math.e) * A).exp2_(), state)
    with without_autocast(x):
        return (C.transpose(1, 2) @ s.reshape(batch, groups, -1, n).mT).reshape(x.shape), s
