import torch
from torch import Tensor

from blockport.model.config.rotary import DynamicRotaryConfig, Rotary2DConfig, RotaryConfig
from blockport.model.config.section import known
from blockport.model.context import Context
from blockport.model.kernels.functions import cast, upcast


class Rotary:
    """It holds no tensors, so that neither a cast of the model nor the meta device can spoil its frequencies."""

    def __init__(self, config: RotaryConfig, head_size: int) -> None:
        self.frequencies = tuple(config.frequencies(head_size))
        self.amplitude = config.amplitude
        self.dynamic = config if isinstance(config, DynamicRotaryConfig) else None
        self.two_axes = isinstance(config, Rotary2DConfig)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        """Rotate x, which is [batch, time, head, d]."""
        half = len(self.frequencies)
        if not half:
            return x
        whole = x.size(-1) == 2 * half
        y = upcast(x if whole else x[..., : 2 * half])
        cos, sin = self._factors(context, y.dtype)
        y = cast((y * cos).addcmul_(y.roll(half, -1), sin), x.dtype)
        return y if whole else torch.cat([y, x[..., 2 * half :]], -1)

    def _factors(self, context: Context, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the factor for each channel, and the factor for the channel that it is paired with."""
        key = (self.frequencies, self.amplitude, self.dynamic, self.two_axes, dtype)
        if key not in context.memo:
            frequencies = torch.tensor(self.frequencies, dtype=torch.float64, device=context.positions.device)
            if self.dynamic:
                frequencies = _stretched(frequencies, self.dynamic, context.positions.max() + 1)
            positions = context.positions[..., None]
            if self.two_axes:
                positions = known(context.grid).repeat_interleave(len(frequencies) // 2, -1)
            angles = positions[..., None, :] * frequencies
            cos, sin = ((self.amplitude * each).to(dtype) for each in (angles.cos(), angles.sin()))
            context.memo[key] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        factors: tuple[Tensor, Tensor] = context.memo[key]
        return factors


def _stretched(frequencies: Tensor, config: DynamicRotaryConfig, length: Tensor) -> Tensor:
    """Raise the base until the slowest frequency has fallen by a factor that grows with the length."""
    excess = (length.to(frequencies.dtype) / config.original_context_length - 1).clamp(min=0)
    powers = torch.linspace(0, -1, len(frequencies), dtype=frequencies.dtype, device=frequencies.device)
    return frequencies * (1 + config.scale_factor * excess).pow(powers)
