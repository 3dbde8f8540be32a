from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from blockport.model.config.attention import AttentionConfig
from blockport.model.config.base import Size, reject
from blockport.model.config.initialization import ZEROS
from blockport.model.config.linear import AffineLinearConfig, LinearConfig
from blockport.model.config.mlp import MLPConfig
from blockport.model.config.normalization import LayerNormConfig, Normalization
from blockport.model.config.parameter import Tensors
from blockport.model.config.section import Defaults, SublayerConfig

if TYPE_CHECKING:
    from torch import nn

ADAPTABLE = {"query": "mixer.query", "key": "mixer.key", "value": "mixer.value", "layer_1": "mlp.layer_1"}
"""These layers can have adapters. The values are their paths in the body of an input block."""


class InputBlockConfig(SublayerConfig):
    """An input block adds out_proj(mlp(norm_2(mixer(norm_1(x))))) to what the mixer of its block reads, as in Zamba2.

    It has no residual connections, and its output does not join the residual stream.
    """

    mixer: AttentionConfig
    mlp: MLPConfig = MLPConfig()
    normalization: Normalization = LayerNormConfig()
    reads_embeddings: bool = False
    """Join the token embeddings to the hidden state, so that the attention's input is twice as wide."""
    share_weights: bool = False
    """Every use of the block has the same attention, MLP and norms, stored once. The adapters and `output_layer` are
    each use's own."""
    adapted_layers: list[Literal["query", "key", "value", "layer_1"]] = Field(default_factory=list)
    """Each of these layers gets a low-rank adapter, which adds up(down(x)) to its output."""
    adapter_rank: Size = 8
    adapter_down_layer: LinearConfig = LinearConfig()
    adapter_up_layer: LinearConfig = LinearConfig()
    output_layer: AffineLinearConfig = AffineLinearConfig()

    def input_size(self, hidden_size: int) -> int:
        return 2 * hidden_size if self.reads_embeddings else hidden_size

    def check(self) -> None:
        if self.mixer.shared_key_value and "value" in self.adapted_layers:
            raise reject("adapted_layers", "with shared_key_value there is no `value` layer; remove it from this list")

    def with_defaults(self, defaults: Defaults) -> Self:
        wide = Defaults(self.input_size(defaults.hidden_size), defaults.add_linear_biases, defaults.init_std)
        return self.replace(
            mixer=self.mixer.resolve(wide),
            mlp=self.mlp.resolve(defaults),
            normalization=self.normalization.resolve(),
            adapted_layers=[name for name in ADAPTABLE if name in self.adapted_layers],
            adapter_down_layer=self.adapter_down_layer.resolve(defaults.normal()),
            adapter_up_layer=self.adapter_up_layer.resolve(ZEROS),
            output_layer=self.output_layer.resolve(defaults.normal(), defaults.add_linear_biases),
        )

    def tensors(self, hidden_size: int) -> Tensors:
        wide = self.input_size(hidden_size)
        dense = self.mixer.gather({"dense": self.mixer.dense_layer.tensors(self.mixer.widths[0], hidden_size)})
        parts = {
            "body.norm_1": self.normalization.tensors(wide),
            "body.mixer": self.mixer.tensors(wide) | dense,
            "body.norm_2": self.normalization.tensors(hidden_size),
            "body.mlp": self.mlp.tensors(hidden_size),
        }
        for name in self.adapted_layers:
            part, layer = ADAPTABLE[name].split(".")
            outputs, inputs = parts[f"body.{part}"][f"{layer}.weight"].shape
            parts[f"adapters.{name}.down"] = self.adapter_down_layer.tensors(inputs, self.adapter_rank)
            parts[f"adapters.{name}.up"] = self.adapter_up_layer.tensors(self.adapter_rank, outputs)
        return self.gather({**parts, "out_proj": self.output_layer.tensors(hidden_size, hidden_size)})

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.layers.input_block import InputBlock

        return InputBlock(self, hidden_size)
