import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeVar

from blockport.model.config.base import Config, NonNegative, TrainingOnly
from blockport.model.config.initialization import ZEROS, Initialization, InitializationConfig, Shape

if TYPE_CHECKING:
    from torch import nn

M = TypeVar("M", bound="nn.Module")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: Shape
    initialization: InitializationConfig
    lr_scale: float
    """This is the product of every `lr_scale` from the config that listed the tensor down to the parameter."""
    weight_decay: bool | float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Tensors = dict[str, TensorSpec]


class ParameterConfig(Config):
    initialization: TrainingOnly[Initialization | None] = None
    lr_scale: TrainingOnly[NonNegative] = 1.0
    """It multiplies the learning rate, as do the scales of all enclosing sections. 0 freezes the parameter."""
    weight_decay: TrainingOnly[bool | NonNegative | None] = None
    """True or false switches the optimizer's weight decay, and a number replaces its rate."""

    def resolve(self, initialization: InitializationConfig, *, weight_decay: bool) -> Self:
        return self.fill(initialization=initialization, weight_decay=weight_decay)

    def tensor(self, *shape: int) -> TensorSpec:
        return TensorSpec(shape, self.initialization or ZEROS, self.lr_scale, self.weight_decay or False)

    def get_parameter(self, *shape: int) -> "nn.Parameter":
        """Draw a fresh parameter on torch's default device, under torch's global seed."""
        import numpy as np
        import torch

        data = torch.empty(shape)
        if not data.is_meta:
            generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
            data.copy_(torch.from_numpy(self.tensor(*shape).initialization.sample(shape, generator)))
        return torch.nn.Parameter(data, requires_grad=self.lr_scale > 0)


class OptionalParameterConfig(ParameterConfig):
    enabled: bool | None = None

    def resolve(self, initialization: InitializationConfig, *, weight_decay: bool, enabled: bool = False) -> Self:
        return self.fill(initialization=initialization, weight_decay=weight_decay, enabled=enabled)

    def tensor(self, *shape: int) -> TensorSpec | None:  # type: ignore[override]
        return super().tensor(*shape) if self.enabled else None

    def get_parameter(self, *shape: int) -> "nn.Parameter | None":  # type: ignore[override]
        return super().get_parameter(*shape) if self.enabled else None


class LayerConfig(Config):
    lr_scale: TrainingOnly[NonNegative] = 1.0
    """It multiplies the learning rate of every parameter in this section. 0 freezes them."""

    def gather(self, children: Mapping[str, TensorSpec | Tensors | None]) -> Tensors:
        """List the children's tensors under their names, as torch would, and apply this section's `lr_scale`."""
        tensors: Tensors = {}
        for name, child in children.items():
            if isinstance(child, TensorSpec):
                tensors[name] = child
            elif child:
                tensors.update((f"{name}.{key}", spec) for key, spec in child.items())
        if self.lr_scale == 1:
            return tensors
        return {name: replace(spec, lr_scale=spec.lr_scale * self.lr_scale) for name, spec in tensors.items()}

    def freeze_if_unscaled(self, module: M) -> M:
        return module.requires_grad_(False) if self.lr_scale == 0 else module
