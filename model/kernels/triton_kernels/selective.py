"""Each program walks through time with the states of a few channels in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.limits import require_inference
from blockport.model.kernels.triton_kernels.step import step
from blockport.model.kernels.triton_kernels.tiles import blocks, launch, power_of_two, read, span, strided

# Time is serial, so the work is spread by making programs small: one warp, with four states to a thread.
TILE_VALUES = 128
UNROLLED_STEPS = 8


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    require_inference(x, dt, A, B, C, state)
    batch, time, channels = x.shape
    groups, n = B.shape[2:]
    size = channels // groups
    if time == 1:
        x, dt = (each.reshape(batch, groups, size) for each in (x, dt))
        state = None if state is None else state.reshape(batch, groups, size, n)
        y, final = step(x, dt, A.reshape(groups, size, n), B[:, 0], C[:, 0], state)
        return y.view(batch, 1, channels), final.view(batch, channels, n)

    y = x.new_empty(x.shape, dtype=torch.float32)
    final = y.new_empty(batch, channels, n)
    columns = power_of_two(n)
    rows = power_of_two(size, most=max(TILE_VALUES // columns, 1))
    launch(
        _scan, (batch * groups * blocks(size, rows),), y, final, *strided(x, dt, A, B, C, state), time, groups, size, n,
        STEPS=UNROLLED_STEPS, CHANNELS=rows, N=columns, num_warps=power_of_two(blocks(columns, TILE_VALUES), most=8),
    )  # fmt: skip
    return y, final


@triton.jit(do_not_specialize=["time"])
def _scan(
    y: tl.tensor, final: tl.tensor,
    x: tl.tensor, x_strides: tl.tuple,
    dt: tl.tensor, dt_strides: tl.tuple,
    A: tl.tensor, A_strides: tl.tuple,
    B: tl.tensor, B_strides: tl.tuple,
    C: tl.tensor, C_strides: tl.tuple,
    state: tl.tensor, state_strides: tl.tuple,
    time: tl.tensor, groups: tl.tensor, size: tl.tensor, state_size: tl.tensor,
    STEPS: tl.constexpr, CHANNELS: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    program, group_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size, CHANNELS)
    row, group = program // group_blocks // groups, program // group_blocks % groups
    member, n = span(program % group_blocks, CHANNELS)[:, None], span(0, N)[None, :]
    c, channels = group * size + member, groups * size
    is_channel, is_n = member < size, n < state_size

    x += row * x_strides[0] + c * x_strides[2]
    dt += row * dt_strides[0] + c * dt_strides[2]
    B += row * B_strides[0] + group * B_strides[2] + n * B_strides[3]
    C += row * C_strides[0] + group * C_strides[2] + n * C_strides[3]
    rates = read(A + c * A_strides[0] + n * A_strides[1], is_channel & is_n)
    s = tl.zeros((CHANNELS, N), tl.float32)
    if state is not None:
        s = read(state + row * state_strides[0] + c * state_strides[1] + n * state_strides[2], is_channel & is_n)

    steps = span(0, STEPS)[None, :]
    for start in range(0, time, STEPS):
        # With no store between the steps, their loads need not wait for each other.
        outputs = tl.zeros((CHANNELS, STEPS), tl.float32)
        for offset in tl.static_range(STEPS):
            t = tl.full((1, 1), offset, tl.int64) + start
            # Past the end dt is 0, which leaves the state as it is.
            dt_t = read(dt + t * dt_strides[1], is_channel & (t < time))
            x_t = read(x + t * x_strides[1], is_channel & (t < time))
            s = tl.exp(dt_t * rates) * s + dt_t * x_t * read(B + t * B_strides[1], is_n & (t < time))
            y_t = tl.sum(s * read(C + t * C_strides[1], is_n & (t < time)), 1)
            outputs = tl.where(steps == offset, y_t[:, None], outputs)
        tl.store(y + (row * time + start + steps) * channels + c, outputs, mask=is_channel & (start + steps < time))
    tl.store(final + (row * channels + c) * state_size + n, s, mask=is_channel & is_n)
