from typing import TYPE_CHECKING, Literal, Self

from blockport.model.config.linear import AffineLinearConfig, CausalConv1dConfig
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.parameter import Tensors
from blockport.model.config.section import Defaults

if TYPE_CHECKING:
    from torch import nn


class GatedConvolutionConfig(MixerConfig):
    """This short convolution is gated before and after: out_proj(c * convolution(b * x)), as in LFM2."""

    output_modules = ("out_proj",)

    type: Literal["gated_convolution"] = "gated_convolution"
    b_layer: AffineLinearConfig = AffineLinearConfig()
    c_layer: AffineLinearConfig = AffineLinearConfig()
    x_layer: AffineLinearConfig = AffineLinearConfig()
    convolution_layer: CausalConv1dConfig = CausalConv1dConfig()
    output_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def input_layers(self) -> dict[str, AffineLinearConfig]:
        return {"b": self.b_layer, "c": self.c_layer, "x": self.x_layer}

    def with_defaults(self, defaults: Defaults) -> Self:
        biased = defaults.add_linear_biases
        return self.replace(
            **{f"{part}_layer": layer.resolve(defaults.normal(), biased) for part, layer in self.input_layers.items()},
            convolution_layer=self.convolution_layer.resolve(defaults.hidden_size, biased, "identity"),
            output_layer=self.output_layer.resolve(defaults.normal(), biased),
        )

    def tensors(self, hidden_size: int) -> Tensors:
        parts = self.input_layers.items()
        return self.gather(
            {
                **{f"in_proj.{part}": layer.tensors(hidden_size, hidden_size) for part, layer in parts},
                "convolution": self.convolution_layer.tensors(hidden_size),
                "out_proj": self.output_layer.tensors(hidden_size, hidden_size),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.gated_convolution import GatedConvolution

        return GatedConvolution(self, hidden_size)
