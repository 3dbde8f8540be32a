from typing import TYPE_CHECKING, Annotated, Literal, Self

from blockport.model.config.base import Activation, ByType, Positive, Variant
from blockport.model.config.initialization import ONES, ZEROS
from blockport.model.config.parameter import LayerConfig, ParameterConfig, Tensors

if TYPE_CHECKING:
    from torch import nn


class NormalizationConfig(Variant, LayerConfig):
    def resolve(self) -> Self:
        return self

    def tensors(self, size: int) -> Tensors:
        return {}

    def get_layer(self, size: int) -> "nn.Module":
        from torch import nn

        return nn.Identity()


Normalization = Annotated[NormalizationConfig, ByType(default="layer_norm")]


class NoNormalizationConfig(NormalizationConfig):
    type: Literal["none"] = "none"


NO_NORM = NoNormalizationConfig()


class FixedRMSNormConfig(NormalizationConfig):
    type: Literal["fixed_rms_norm"] = "fixed_rms_norm"
    epsilon: Positive = 1e-5

    def get_layer(self, size: int) -> "nn.Module":
        from blockport.model.layers.normalization import RMSNorm

        return RMSNorm(None, self.epsilon)


class WeightedNormConfig(NormalizationConfig):
    epsilon: Positive = 1e-5
    zero_centered: bool = False
    """Scale by 1 + weight."""
    weight: ParameterConfig = ParameterConfig()

    def resolve(self) -> Self:
        return self.replace(weight=self.weight.resolve(ZEROS if self.zero_centered else ONES, weight_decay=False))

    def tensors(self, size: int) -> Tensors:
        return self.gather({"weight": self.weight.tensor(size)})

    def get_layer(self, size: int, groups: int = 1) -> "nn.Module":
        from blockport.model.layers.normalization import RMSNorm

        weight = self.resolve().weight.get_parameter(size)
        return self.freeze_if_unscaled(RMSNorm(weight, self.epsilon, self.zero_centered, groups))


class RMSNormConfig(WeightedNormConfig):
    type: Literal["rms_norm"] = "rms_norm"


class GatedRMSNormConfig(WeightedNormConfig):
    """The delta-rule mixers multiply this RMS norm's output by an activated gate."""

    type: Literal["gated_rms_norm"] = "gated_rms_norm"
    activation: Activation = "silu"


class LayerNormConfig(WeightedNormConfig):
    type: Literal["layer_norm"] = "layer_norm"
    bias: ParameterConfig = ParameterConfig()

    def resolve(self) -> Self:
        return super().resolve().replace(bias=self.bias.resolve(ZEROS, weight_decay=False))

    def tensors(self, size: int) -> Tensors:
        return self.gather({"weight": self.weight.tensor(size), "bias": self.bias.tensor(size)})

    def get_layer(self, size: int, groups: int = 1) -> "nn.Module":
        from blockport.model.layers.normalization import LayerNorm

        config = self.resolve()
        weight, bias = config.weight.get_parameter(size), config.bias.get_parameter(size)
        return self.freeze_if_unscaled(LayerNorm(weight, bias, self.epsilon, self.zero_centered))


def resolve_norm(norm: NormalizationConfig | None) -> NormalizationConfig | None:
    return norm and norm.resolve()
