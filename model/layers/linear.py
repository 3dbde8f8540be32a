"""Every linear layer is an `nn.Linear` that is used by calling it, so a library such as PEFT can wrap or replace it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.ssm import SSMConfig
from blockport.model.kernels.functions import cast, upcast


class Linear(nn.Linear):
    """The input is cast to the weight's type, so that a wider residual stream or gate can feed the layer."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)  # nn.Linear would draw parameters of its own.
        self.out_features, self.in_features = weight.shape[-2:]
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        return F.linear(cast(x, weight.dtype), weight, None if bias is None else cast(bias, weight.dtype))

    if TYPE_CHECKING:
        __call__ = forward


class Router(Linear):
    """This layer works in at least float32, since in half precision near ties between experts become exact ones."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(upcast(x), upcast(self.weight))


class ExpertStack(Linear):
    """The weight is [expert, out, in]. An adapter on this layer is shared by all experts, and merges into each."""

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:  # type: ignore[override]
        """The rows of x are sorted by expert, and `counts` says how many each expert has."""
        weight = self.weight
        pairs = zip(torch.split(cast(x, weight.dtype), counts), weight.unbind(), strict=True)
        return torch.cat([F.linear(rows, matrix) for rows, matrix in pairs])

    if TYPE_CHECKING:
        __call__ = forward  # type: ignore[assignment]


@dataclass(frozen=True)
class Multipliers:
    """These constants multiply a linear layer's input and output."""

    before: float
    after: float

    def surround(self, layer: nn.Module) -> None:
        """Apply the constants around whatever module has taken the place of a `ScaledLinear`.

        An adapter that they did not reach would compute something else once it is merged into the weight.
        """
        if vars(layer).get("applies_multipliers"):
            return
        for module in layer.modules():
            vars(module)["applies_multipliers"] = module is layer
        if not isinstance(layer, ScaledLinear) and self._scale_output not in layer._forward_hooks.values():
            layer.register_forward_pre_hook(self._scale_input)
            layer.register_forward_hook(self._scale_output)

    def _scale_input(self, layer: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        return (arguments[0] * self.before,) if layer.applies_multipliers else arguments

    def _scale_output(self, layer: nn.Module, _: object, output: Tensor) -> Tensor:
        return output * self.after if layer.applies_multipliers else output


class ScaledLinear(Linear):
    """This linear layer applies its multipliers itself, unless a wrapper around it does."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, before: float, after: float) -> None:
        super().__init__(weight, bias)
        self.multipliers = Multipliers(before, after)
        self.applies_multipliers = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.applies_multipliers:
            return super().forward(x)
        return super().forward(x * self.multipliers.before) * self.multipliers.after


def input_projection(config: SSMConfig, hidden_size: int) -> nn.ModuleDict:
    parts = config.input_parts.items()
    return nn.ModuleDict({part: config.input_layer(part).get_layer(hidden_size, width) for part, width in parts})
