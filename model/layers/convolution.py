from torch import Tensor, nn

from blockport.model.context import Context


class CausalConv1d(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, activation: str) -> None:
        super().__init__()
        self.weight = weight  # [channel, 1, tap]
        self.bias = bias
        self.activation = activation

    def forward(self, x: Tensor, context: Context) -> Tensor:
        # Biases make padding non-zero. It must be zero going in, as before the start of a sequence, and zero coming
        # out, so that the recurrence that follows keeps its empty state.
        x = context.without_padding(x)
        y, state = context.kernels.causal_conv(x, self.weight[:, 0], self.bias, self.activation, context.recall(self))
        context.remember(self, state)
        return context.without_padding(y)
