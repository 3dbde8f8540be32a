"""These kernels call mamba-ssm and causal-conv1d. Importing this module imports both.

The limits are those of their sources: causal_conv1d.cpp, selective_scan.cpp, ssd_combined.py and
selective_state_update.py. Their scans return the input's type, so they are given float32.
"""

import os

import torch
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from torch import Tensor

from blockport.model.kernels.backend import WithState
from blockport.model.kernels.functions import cast, upcast
from blockport.model.kernels.limits import require, require_inference

CHUNK = 128
ACTIVATIONS = {"silu": "silu", "identity": None}
LARGEST_STATE = 256
LARGEST_GRID = 65535
LARGEST_OFFSET = 2**31 - 1
# In float32 a smaller step still decays by exactly 1, and a larger one by as good as 0.
STEP_RANGE = (2.0**-40, 30.0)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, state: Tensor | None) -> WithState:
    require_inference(x, weight, bias, state)
    batch, time, channels = x.shape
    past = weight.size(1) - 1
    require(1 <= past <= 3, f"causal-conv1d takes 2 to 4 taps, not {past + 1}")
    require(activation in ACTIVATIONS, f"causal-conv1d has no {activation} activation")
    # Only causal-conv1d's channels-last kernel takes an initial state.
    require(time == 1 or channels % 8 == 0, f"causal-conv1d takes a multiple of 8 channels, not {channels}")
    _require_offsets(batch * max(time, past) * channels)
    if bias is not None:
        weight, bias = (weight, bias) if bias.dtype is weight.dtype else (upcast(weight), upcast(bias))
        bias = bias.contiguous()

    state = x.new_zeros(batch, past, channels) if state is None else cast(state, x.dtype)
    if time == 1:
        final = state.clone(memory_format=torch.contiguous_format)
        y = causal_conv1d_update(x.mT, final.mT, weight, bias, activation=ACTIVATIONS[activation])
    else:
        final = torch.cat([state[:, time:], x[:, -past:]], 1)
        y = causal_conv1d_fn(
            _aligned(x).mT, weight, bias, initial_states=_aligned(state).mT, activation=ACTIVATIONS[activation]
        )
    return y.mT, final


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    require_inference(x, dt, A, B, C, state)
    batch, time, channels = x.shape
    groups, n = B.shape[2:]
    if time == 1:
        x, dt = (each.reshape(batch, groups, -1) for each in (x, dt))
        y, final = _step(x, dt, A.reshape(groups, -1, n), B[:, 0], C[:, 0], state)
        return y.reshape(batch, 1, channels), final.view(batch, channels, n)
    require(state is None, "mamba-ssm's selective scan takes no initial state")
    require(n <= LARGEST_STATE, f"mamba-ssm's selective scan takes a state size up to {LARGEST_STATE}, not {n}")
    _require_grid(channels)
    x, dt, B, C = (_aligned(upcast(each).movedim(1, -1)) for each in (x, dt, B, C))
    y, final = selective_scan_fn(x, dt, _aligned(upcast(A)), B, C, return_last_state=True)
    return y.mT, final.contiguous()


def ssd_scan(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    require_inference(x, log_decay, B, C, state)
    batch, time, heads, size = x.shape
    n = B.size(3)
    if time > 1:
        # Half-precision inputs are already as coarse as TF32, but a float32 model would lose 13 bits.
        exact = os.environ.get("TRITON_F32_DEFAULT") in ("ieee", "tf32x3")
        require(B.dtype is not torch.float32 or exact, "mamba-ssm's chunked scan would round float32 to TF32")
        chunks = -(-time // CHUNK)
        _require_grid(batch * chunks, heads)
        _require_offsets(batch * chunks * heads * max(size, CHUNK) * max(n, CHUNK))

    # mamba-ssm computes S = exp(dt A) S + dt x B, which is our scan with A = -1, dt = -log_decay and x / dt.
    dt = upcast(log_decay).neg().clamp_(*STEP_RANGE)
    x, A = x / dt[..., None], dt.new_full((heads,), -1.0)
    if time == 1:
        dt, A = dt[:, 0, :, None].expand(-1, -1, size), A[:, None, None].expand(-1, size, n)
        y, final = _step(x[:, 0], dt, A, B[:, 0], C[:, 0], state)
        return y[:, None], final
    x, dt, B, C = (upcast(each).contiguous() for each in (x, dt, B, C))
    state = None if state is None else state.contiguous()
    y, final = mamba_chunk_scan_combined(x, dt, A, B, C, CHUNK, initial_states=state, return_final_states=True)
    return y, final


def _step(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> WithState:
    """Decode one token. x and dt are [batch, head, p], A is [head, p, n], and B and C are [batch, group, n]."""
    batch, heads, size = x.shape
    _require_grid(batch, heads)
    _require_offsets(batch * A.numel(), *(batch * each.stride(0) for each in (x, dt, B, C)))
    x = upcast(x)
    if state is None:
        final = x.new_zeros(batch, *A.shape)
    else:
        final = upcast(state).clone(memory_format=torch.contiguous_format).view(batch, *A.shape)
    # D and dt_bias are optional, but selective_state_update fails without them.
    zeros = x.new_zeros(()).expand(heads, size)
    return selective_state_update(final, x, dt, A, B, C, D=zeros, dt_bias=zeros), final


def _aligned(x: Tensor) -> Tensor:
    """Make x contiguous, with plain strides even on axes of length 1, and align it for 16-byte loads."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.data_ptr() % 16 else flat).view(x.shape)


def _require_grid(*sizes: int) -> None:
    require(max(sizes) <= LARGEST_GRID, f"the launch would need over {LARGEST_GRID} blocks on one axis")


def _require_offsets(*sizes: int) -> None:
    require(max(sizes) <= LARGEST_OFFSET, "a tensor is too large for 32-bit offsets")
