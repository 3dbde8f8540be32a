from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.ssm import SSMConfig
from blockport.model.kernels.functions import cast


class Linear(nn.Module):
    """The input is cast to the weight's type, so that a wider residual stream or gate can feed the layer."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight  # [out, in], or [expert, out, in] for a stack, which only the experts kernel applies
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        return F.linear(cast(x, weight.dtype), weight, None if bias is None else cast(bias, weight.dtype))

    if TYPE_CHECKING:
        __call__ = forward

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, bias={self.bias is not None}"


class ScaledLinear(Linear):
    """This linear layer multiplies its input and its output by constants."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, before: float, after: float) -> None:
        super().__init__(weight, bias)
        self.before, self.after = before, after

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.before) * self.after


def input_projection(config: SSMConfig, hidden_size: int) -> nn.ModuleDict:
    parts = config.input_parts.items()
    return nn.ModuleDict({part: config.input_layer(part).get_layer(hidden_size, width) for part, width in parts})
