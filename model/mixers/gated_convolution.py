from torch import Tensor, nn

from blockport.model.config.gated_convolution import GatedConvolutionConfig
from blockport.model.context import Context


class GatedConvolution(nn.Module):
    def __init__(self, config: GatedConvolutionConfig, hidden_size: int) -> None:
        super().__init__()
        parts = config.input_layers.items()
        self.in_proj = nn.ModuleDict({part: layer.get_layer(hidden_size, hidden_size) for part, layer in parts})
        self.convolution = config.convolution_layer.get_layer(hidden_size)
        self.out_proj = config.output_layer.get_layer(hidden_size, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        b, c, x = (self.in_proj[part](hidden) for part in "bcx")
        return self.out_proj(c * self.convolution(b * x, context))
