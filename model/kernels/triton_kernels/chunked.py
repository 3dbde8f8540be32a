"""The first pass computes the state that enters each chunk, and the second computes all outputs in parallel.

Each decay is the exponential of a sum over just its own steps. A difference of running sums would lose a small decay
that follows a large one. Products ask for "ieee", since Triton would otherwise round float32 to TF32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.limits import require_inference
from blockport.model.kernels.triton_kernels.step import step
from blockport.model.kernels.triton_kernels.tiles import blocks, launch, power_of_two, read, span, strided

CHUNK = 64
SMALLEST_PRODUCT = 16
STATE_TILE = 32
OUTPUT_TILE = 64


def ssd_scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    require_inference(x, log_decay, B, C, state)
    batch, time, heads, size = x.shape
    groups, n = B.shape[2:]
    if time == 1:
        y, final = step(x[:, 0], log_decay[:, 0, :, None].expand(-1, -1, size), None, B[:, 0], C[:, 0], state)
        return y[:, None], final

    chunks = blocks(time, CHUNK)
    y = x.new_empty(x.shape, dtype=torch.float32)
    entering, final = y.new_empty(batch, heads, chunks, size, n), y.new_empty(batch, heads, size, n)
    sizes = (time, heads, heads // groups, size, n)
    rows, columns = (power_of_two(each, SMALLEST_PRODUCT, STATE_TILE) for each in (size, n))
    launch(
        _carry_states, (batch * heads, blocks(size, rows), blocks(n, columns)),
        entering, final, *strided(x, log_decay, B, state), *sizes, TIME=CHUNK, P=rows, N=columns, num_stages=2,
    )  # fmt: skip
    rows = power_of_two(size, SMALLEST_PRODUCT, OUTPUT_TILE)
    launch(
        _chunk_outputs, (batch * heads * chunks, blocks(size, rows)),
        y, entering, *strided(x, log_decay, B, C), *sizes, TIME=CHUNK, P=rows, N=SMALLEST_PRODUCT,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return y, final


@triton.jit(do_not_specialize=["time"])
def _carry_states(
    entering: tl.tensor, final: tl.tensor,
    x: tl.tensor, x_strides: tl.tuple,
    log_decay: tl.tensor, decay_strides: tl.tuple,
    B: tl.tensor, B_strides: tl.tuple,
    state: tl.tensor, state_strides: tl.tuple,
    time: tl.tensor, heads: tl.tensor, group_heads: tl.tensor, size: tl.tensor, state_size: tl.tensor,
    TIME: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(time, TIME)
    row, head = program // heads, program % heads
    p, n = span(tl.program_id(1), P)[:, None], span(tl.program_id(2), N)[None, :]
    inside = (p < size) & (n < state_size)
    x += row * x_strides[0] + head * x_strides[2] + p * x_strides[3]
    log_decay += row * decay_strides[0] + head * decay_strides[2]
    B += row * B_strides[0] + head // group_heads * B_strides[2] + n * B_strides[3]
    S = tl.zeros((P, N), tl.float32)
    if state is not None:
        state += row * state_strides[0] + head * state_strides[1]
        S = read(state + p * state_strides[2] + n * state_strides[3], inside)

    for chunk in range(chunks):
        tl.store(entering + ((program * chunks + chunk) * size + p) * state_size + n, S, mask=inside)
        t = span(chunk, TIME)
        own = read(log_decay + t * decay_strides[1], t < time)
        to_end = tl.exp(tl.sum(tl.where(t[:, None] > t[None, :], own[:, None], 0.0), 0))
        x_c = read(x + t[None, :] * x_strides[1], (p < size) & (t[None, :] < time))  # [p, time]
        B_c = read(B + t[:, None] * B_strides[1], (t[:, None] < time) & (n < state_size))  # [time, n]
        S = S * tl.exp(tl.sum(own, 0)) + tl.dot(x_c * to_end[None, :], B_c, input_precision="ieee")
    tl.store(final + (program * size + p) * state_size + n, S, mask=inside)


@triton.jit(do_not_specialize=["time"])
def _chunk_outputs(
    y: tl.tensor, entering: tl.tensor,
    x: tl.tensor, x_strides: tl.tuple,
    log_decay: tl.tensor, decay_strides: tl.tuple,
    B: tl.tensor, B_strides: tl.tuple,
    C: tl.tensor, C_strides: tl.tuple,
    time: tl.tensor, heads: tl.tensor, group_heads: tl.tensor, size: tl.tensor, state_size: tl.tensor,
    TIME: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(time, TIME)
    row, head = program // chunks // heads, program // chunks % heads
    steps, p = span(program % chunks, TIME), span(tl.program_id(1), P)[None, :]
    t, s = steps[:, None], steps[None, :]  # t reads what s wrote
    B += row * B_strides[0] + s * B_strides[1] + head // group_heads * B_strides[2]
    C += row * C_strides[0] + t * C_strides[1] + head // group_heads * C_strides[2]
    entering += (program * size + p) * state_size

    scores, recalled = tl.zeros((TIME, TIME), tl.float32), tl.zeros((TIME, P), tl.float32)
    for block in range(tl.cdiv(state_size, N)):
        n = span(block, N)
        C_c = read(C + n[None, :] * C_strides[3], (t < time) & (n[None, :] < state_size))  # [time, n]
        B_c = read(B + n[:, None] * B_strides[3], (n[:, None] < state_size) & (s < time))  # [n, time]
        S = read(entering + n[:, None], (n[:, None] < state_size) & (p < size))  # [n, p]
        scores = tl.dot(C_c, B_c, scores, input_precision="ieee")
        recalled = tl.dot(C_c, S, recalled, input_precision="ieee")

    own = read(log_decay + row * decay_strides[0] + steps * decay_strides[1] + head * decay_strides[2], steps < time)
    between = tl.exp(tl.cumsum(tl.where(t > s, own[:, None], 0.0), 0))
    inside = (t < time) & (p < size)
    x_c = read(x + row * x_strides[0] + t * x_strides[1] + head * x_strides[2] + p * x_strides[3], inside)
    recalled *= tl.exp(tl.cumsum(own, 0))[:, None]
    outputs = tl.dot(tl.where(t >= s, scores * between, 0.0), x_c, recalled, input_precision="ieee")
    tl.store(y + ((row * time + t) * heads + head) * size + p, outputs, mask=inside)
