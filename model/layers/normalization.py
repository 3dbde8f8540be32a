"""These norms work over the last axis in at least float32, and return their input's type."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.normalization import NoNormalizationConfig, NormalizationConfig
from blockport.model.kernels.functions import cast, upcast


class RMSNorm(nn.Module):
    def __init__(
        self, weight: nn.Parameter | None, epsilon: float, zero_centered: bool = False, groups: int = 1
    ) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon
        self.zero_centered = zero_centered
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        y = upcast(x) if self.groups == 1 else torch.unflatten(upcast(x), -1, (self.groups, -1))
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + self.epsilon)
        if self.groups > 1:
            y = y.flatten(-2)
        if (weight := self.weight) is not None:
            y *= upcast(weight) + 1 if self.zero_centered else weight
        return cast(y, x.dtype)


class LayerNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter, epsilon: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.epsilon = epsilon
        self.zero_centered = zero_centered

    def forward(self, x: Tensor) -> Tensor:
        y = upcast(x)
        weight, bias = cast(self.weight, y.dtype), cast(self.bias, y.dtype)
        y = F.layer_norm(y, weight.shape, weight + 1 if self.zero_centered else weight, bias, self.epsilon)
        return cast(y, x.dtype)


def optional_norm(config: NormalizationConfig | None, size: int) -> nn.Module | None:
    """Return None for an absent norm, since even an identity would slow decoding and be recorded."""
    return None if config is None or isinstance(config, NoNormalizationConfig) else config.get_layer(size)


def normalize(norm: nn.Module | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)
