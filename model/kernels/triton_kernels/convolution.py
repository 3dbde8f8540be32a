"""One launch computes the convolution, its bias, its activation and its next state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import activate, cast
from blockport.model.kernels.limits import require_inference
from blockport.model.kernels.triton_kernels.tiles import blocks, launch, power_of_two, read, span, strided

TIME_TILE = 16
CHANNEL_TILE = 128


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, state: Tensor | None) -> WithState:
    require_inference(x, weight, bias, state)
    batch, time, channels = x.shape
    taps = weight.size(1)
    fused = activation in ("silu", "identity")
    y = x.new_empty(x.shape, dtype=x.dtype if fused else torch.float32)
    final = x.new_empty(batch, taps - 1, channels)
    rows, width = 1 if time == 1 else TIME_TILE, power_of_two(channels, most=CHANNEL_TILE)
    grid = (batch * blocks(time, rows), blocks(channels, width))
    launch(
        _convolve, grid, y, final, *strided(x, weight, bias, state), time, channels,
        TAPS=taps, SILU=activation == "silu", TIME=rows, CHANNELS=width,
    )  # fmt: skip
    return y if fused else cast(activate(y, activation), x.dtype), final


@triton.jit(do_not_specialize=["time"])
def _convolve(
    y: tl.tensor, final: tl.tensor,
    x: tl.tensor, x_strides: tl.tuple,
    weight: tl.tensor, weight_strides: tl.tuple,
    bias: tl.tensor, bias_strides: tl.tuple,
    state: tl.tensor, state_strides: tl.tuple,
    time: tl.tensor, channels: tl.tensor,
    TAPS: tl.constexpr, SILU: tl.constexpr, TIME: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    program, time_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(time, TIME)
    row, block = program // time_blocks, program % time_blocks
    t, c = span(block, TIME)[:, None], span(tl.program_id(1), CHANNELS)[None, :]
    inside = (t < time) & (c < channels)
    x += row * x_strides[0] + c * x_strides[2]
    weight += c * weight_strides[0]
    if state is not None:
        state += row * state_strides[0] + c * state_strides[2]

    total = tl.zeros((TIME, CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        source = t + (tap + 1 - TAPS)
        value = read(x + source * x_strides[1], inside & (source >= 0))
        if state is not None:
            value += read(state + (t + tap) * state_strides[1], inside & (source < 0))
        total += value * read(weight, c < channels)
        weight += weight_strides[1]
    if bias is not None:
        total += read(bias + c * bias_strides[0], c < channels)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(y + (row * time + t) * channels + c, total, mask=inside)

    if block == 0:
        for slot in tl.static_range(TAPS - 1):
            # `place` indexes the old state joined to x, since a short input leaves some of the old state.
            place = tl.full((1, 1), slot, tl.int64) + time
            kept = read(x + (place + 1 - TAPS) * x_strides[1], (c < channels) & (place >= TAPS - 1))
            if state is not None:
                kept += read(state + place * state_strides[1], (c < channels) & (place < TAPS - 1))
            tl.store(final + (row * (TAPS - 1) + slot) * channels + c, kept, mask=c < channels)
