"""A decoding step of either scan makes a single pass over the state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.triton_kernels.tiles import blocks, launch, power_of_two, read, span, strided

TILE_VALUES = 1024


def step(x: Tensor, rate: Tensor, A: Tensor | None, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """The step computes S = exp(rate A) S + rate x B, or without A, S = exp(rate) S + x B. Then y = S C.

    x, rate: [batch, head, p]; A: [head, p, n]; B, C: [batch, group, n]; state: [batch, head, p, n].
    """
    batch, heads, size = x.shape
    groups, n = B.shape[1:]
    y = x.new_empty(x.shape, dtype=torch.float32)
    final = y.new_empty(batch, heads, size, n)
    columns = power_of_two(n)
    rows = power_of_two(size, most=max(TILE_VALUES // columns, 1))
    launch(
        _step, (batch * heads, blocks(size, rows)), y, final, *strided(x, rate, A, B, C, state),
        heads, heads // groups, size, n, P=rows, N=columns,
    )  # fmt: skip
    return y, final


@triton.jit
def _step(
    y: tl.tensor, final: tl.tensor,
    x: tl.tensor, x_strides: tl.tuple,
    rate: tl.tensor, rate_strides: tl.tuple,
    A: tl.tensor, A_strides: tl.tuple,
    B: tl.tensor, B_strides: tl.tuple,
    C: tl.tensor, C_strides: tl.tuple,
    state: tl.tensor, state_strides: tl.tuple,
    heads: tl.tensor, group_heads: tl.tensor, size: tl.tensor, state_size: tl.tensor,
    P: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, head = program // heads, program % heads
    group = head // group_heads
    p, n = span(tl.program_id(1), P)[:, None], span(0, N)[None, :]
    inside = (p < size) & (n < state_size)

    written = read(x + row * x_strides[0] + head * x_strides[1] + p * x_strides[2], p < size)
    log_decay = read(rate + row * rate_strides[0] + head * rate_strides[1] + p * rate_strides[2], p < size)
    if A is not None:
        written *= log_decay
        log_decay *= read(A + head * A_strides[0] + p * A_strides[1] + n * A_strides[2], inside)
    S = written * read(B + row * B_strides[0] + group * B_strides[1] + n * B_strides[2], n < state_size)
    if state is not None:
        state += row * state_strides[0] + head * state_strides[1]
        S += tl.exp(log_decay) * read(state + p * state_strides[2] + n * state_strides[3], inside)
    C_t = read(C + row * C_strides[0] + group * C_strides[1] + n * C_strides[2], n < state_size)
    tl.store(y + program * size + p, tl.sum(S * C_t, 1)[:, None], mask=p < size)
    tl.store(final + (program * size + p) * state_size + n, S, mask=inside)
