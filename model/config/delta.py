from abc import abstractmethod
from typing import TYPE_CHECKING, Literal, Self

from blockport.model.config.base import Size, omitted_while, require_multiple
from blockport.model.config.initialization import ONES, DecayRateInitialization
from blockport.model.config.linear import AffineLinearConfig, CausalConv1dConfig
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.normalization import GatedRMSNormConfig
from blockport.model.config.parameter import ParameterConfig, Tensors
from blockport.model.config.section import Defaults

if TYPE_CHECKING:
    from torch import nn

Projection = tuple[str, int, int]
"""A projection is the name of the field that configures a linear layer, and the layer's input and output widths."""


class DeltaRuleConfig(MixerConfig):
    add_linear_biases: bool | None = False
    """These mixers have no biases by default, whatever the enclosing sections say."""
    normalization: GatedRMSNormConfig = GatedRMSNormConfig()
    convolution_layer: CausalConv1dConfig = CausalConv1dConfig()
    dt_bias_weight: ParameterConfig = ParameterConfig()
    a_log_weight: ParameterConfig = ParameterConfig()
    negative_eigenvalues: bool = omitted_while(False)
    """Double beta, the strength of each update, so that a step can flip the sign of what the state holds."""

    @abstractmethod
    def projections(self, hidden_size: int) -> dict[str, Projection]:
        """List the linear layers by their names in the module."""

    def with_delta_defaults(self, defaults: Defaults, convolved: int, slowest_decay: float) -> Self:
        biased = defaults.add_linear_biases
        fields = [field for field, _, _ in self.projections(defaults.hidden_size).values()]
        return self.replace(
            **{field: getattr(self, field).resolve(defaults.normal(), biased) for field in fields},
            normalization=self.normalization.resolve(),
            convolution_layer=self.convolution_layer.resolve(convolved, biased),
            dt_bias_weight=self.dt_bias_weight.resolve(ONES, weight_decay=False),
            a_log_weight=self.a_log_weight.resolve(DecayRateInitialization(min=slowest_decay), weight_decay=False),
        )

    def projection_tensors(self, hidden_size: int) -> dict[str, Tensors]:
        return {
            name: getattr(self, field).tensors(inputs, outputs)
            for name, (field, inputs, outputs) in self.projections(hidden_size).items()
        }


class GatedDeltaNetConfig(DeltaRuleConfig):
    """Gated delta net applies the delta rule with one decay for each head."""

    output_modules = ("out_proj",)

    type: Literal["gdn"] = "gdn"
    key_heads: Size = 8
    value_heads: Size = 16
    key_head_dim: Size = 64
    value_head_dim: Size = 64
    qkv_projection_layer: AffineLinearConfig = AffineLinearConfig()
    ba_projection_layer: AffineLinearConfig = AffineLinearConfig()
    output_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_head_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_head_dim

    def check(self) -> None:
        require_multiple(self, "value_heads", "key_heads")

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        return {
            "in_proj_qkvz": ("qkv_projection_layer", hidden_size, 2 * self.keys + 2 * self.values),
            "in_proj_ba": ("ba_projection_layer", hidden_size, 2 * self.value_heads),
            "out_proj": ("output_layer", self.values, hidden_size),
        }

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.with_delta_defaults(defaults, 2 * self.keys + self.values, slowest_decay=0.0)

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather(
            {
                **self.projection_tensors(hidden_size),
                "convolution": self.convolution_layer.tensors(2 * self.keys + self.values),
                "dt_bias": self.dt_bias_weight.tensor(self.value_heads),
                "A_log": self.a_log_weight.tensor(self.value_heads),
                "norm": self.normalization.tensors(self.value_head_dim),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.gdn import GatedDeltaNet

        return GatedDeltaNet(self, hidden_size)


class KimiDeltaAttentionConfig(DeltaRuleConfig):
    """Kimi delta attention applies the delta rule with one decay for each key channel."""

    output_modules = ("o_proj",)

    type: Literal["kda"] = "kda"
    heads: Size = 16
    head_dim: Size = 64
    q_projection_layer: AffineLinearConfig = AffineLinearConfig()
    k_projection_layer: AffineLinearConfig = AffineLinearConfig()
    v_projection_layer: AffineLinearConfig = AffineLinearConfig()
    f_a_projection_layer: AffineLinearConfig = AffineLinearConfig()
    f_b_projection_layer: AffineLinearConfig = AffineLinearConfig()
    g_a_projection_layer: AffineLinearConfig = AffineLinearConfig()
    g_b_projection_layer: AffineLinearConfig = AffineLinearConfig()
    beta_projection_layer: AffineLinearConfig = AffineLinearConfig()
    output_projection_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        return {
            **{f"{part}_proj": (f"{part}_projection_layer", hidden_size, self.width) for part in "qkv"},
            "f_a_proj": ("f_a_projection_layer", hidden_size, self.head_dim),
            "f_b_proj": ("f_b_projection_layer", self.head_dim, self.width),
            "g_a_proj": ("g_a_projection_layer", hidden_size, self.head_dim),
            "g_b_proj": ("g_b_projection_layer", self.head_dim, self.width),
            "beta_proj": ("beta_projection_layer", hidden_size, self.heads),
            "o_proj": ("output_projection_layer", self.width, hidden_size),
        }

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.with_delta_defaults(defaults, self.width, slowest_decay=1.0)

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather(
            {
                **self.projection_tensors(hidden_size),
                **{f"{part}_conv": self.convolution_layer.tensors(self.width) for part in "qkv"},
                "dt_bias": self.dt_bias_weight.tensor(self.width),
                "A_log": self.a_log_weight.tensor(self.heads),
                "norm": self.normalization.tensors(self.head_dim),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.kda import KimiDeltaAttention

        return KimiDeltaAttention(self, hidden_size)
