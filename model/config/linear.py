from typing import TYPE_CHECKING, Self

from blockport.model.config.base import Activation, Size, omitted_while
from blockport.model.config.initialization import (
    ZEROS,
    InitializationConfig,
    NormalInitialization,
    UniformInitialization,
)
from blockport.model.config.parameter import LayerConfig, OptionalParameterConfig, ParameterConfig, Tensors
from blockport.model.config.section import known

if TYPE_CHECKING:
    from blockport.model.layers.convolution import CausalConv1d
    from blockport.model.layers.linear import Linear


class LinearConfig(LayerConfig):
    """This linear layer never has a bias. With `stack`, it holds one matrix for each expert."""

    weight: ParameterConfig = ParameterConfig()

    def resolve(self, weight: InitializationConfig) -> Self:
        return self.replace(weight=self.weight.resolve(weight, weight_decay=True))

    def tensors(self, inputs: int, outputs: int, stack: tuple[int, ...] = ()) -> Tensors:
        return self.gather({"weight": self.weight.tensor(*stack, outputs, inputs)})

    def get_layer(self, inputs: int, outputs: int, stack: tuple[int, ...] = ()) -> "Linear":
        from blockport.model.layers.linear import ExpertStack, Linear

        weight = self.resolve(NormalInitialization(std=inputs**-0.5)).weight.get_parameter(*stack, outputs, inputs)
        return self.freeze_if_unscaled((ExpertStack if stack else Linear)(weight, None))


class AffineLinearConfig(LayerConfig):
    weight: ParameterConfig = ParameterConfig()
    bias: OptionalParameterConfig = OptionalParameterConfig()
    input_multiplier: float = omitted_while(1.0)
    """This constant multiplies the layer's input, and so leaves its bias alone."""
    output_multiplier: float = omitted_while(1.0)
    """This constant multiplies the layer's output, bias included."""

    def resolve(self, weight: InitializationConfig, add_bias: bool, bias: InitializationConfig = ZEROS) -> Self:
        return self.replace(
            weight=self.weight.resolve(weight, weight_decay=True),
            bias=self.bias.resolve(bias, weight_decay=False, enabled=add_bias),
        )

    def tensors(self, inputs: int, outputs: int) -> Tensors:
        return self.gather({"weight": self.weight.tensor(outputs, inputs), "bias": self.bias.tensor(outputs)})

    def get_layer(self, inputs: int, outputs: int) -> "Linear":
        from blockport.model.layers.linear import Linear, ScaledLinear

        config = self.resolve(NormalInitialization(std=inputs**-0.5), add_bias=True)
        weight, bias = config.weight.get_parameter(outputs, inputs), config.bias.get_parameter(outputs)
        if self.input_multiplier == self.output_multiplier == 1:
            return self.freeze_if_unscaled(Linear(weight, bias))
        return self.freeze_if_unscaled(ScaledLinear(weight, bias, self.input_multiplier, self.output_multiplier))


class CausalConv1dConfig(LayerConfig):
    """This depthwise convolution runs over time, and its last weight multiplies the current token."""

    kernel_size: Size = 4
    activation: Activation | None = None
    weight: ParameterConfig = ParameterConfig()
    bias: OptionalParameterConfig = OptionalParameterConfig()

    def resolve(
        self, channels: int, add_bias: bool, activation: Activation = "silu", weight: InitializationConfig | None = None
    ) -> Self:
        uniform = UniformInitialization(scale=(channels * self.kernel_size) ** -0.5)
        return self.fill(activation=activation).replace(
            weight=self.weight.resolve(weight or uniform, weight_decay=True),
            bias=self.bias.resolve(uniform, weight_decay=False, enabled=add_bias),
        )

    def tensors(self, channels: int) -> Tensors:
        weight = self.weight.tensor(channels, 1, self.kernel_size)
        return self.gather({"weight": weight, "bias": self.bias.tensor(channels)})

    def get_layer(self, channels: int) -> "CausalConv1d":
        from blockport.model.layers.convolution import CausalConv1d

        config = self.resolve(channels, add_bias=True, activation="identity")
        weight = config.weight.get_parameter(channels, 1, self.kernel_size)
        layer = CausalConv1d(weight, config.bias.get_parameter(channels), known(config.activation))
        return self.freeze_if_unscaled(layer)
