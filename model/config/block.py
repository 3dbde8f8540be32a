from typing import TYPE_CHECKING, Self

from blockport.model.config.base import Probability, TrainingOnly, omitted_while, reject
from blockport.model.config.initialization import ONES
from blockport.model.config.input_block import InputBlockConfig
from blockport.model.config.mixer import Mixer, MixerConfig
from blockport.model.config.mlp import AnyMLP
from blockport.model.config.normalization import (
    NO_NORM,
    LayerNormConfig,
    Normalization,
    NormalizationConfig,
    resolve_norm,
)
from blockport.model.config.parameter import OptionalParameterConfig, Tensors
from blockport.model.config.section import Defaults, SublayerConfig

if TYPE_CHECKING:
    from torch import nn


class BlockConfig(SublayerConfig):
    """A block applies a mixer and then an MLP, each after a norm, and adds their outputs to the residual stream."""

    mixer: Mixer | None = None
    mlp: AnyMLP | None = None
    share_weights: bool = False
    """Every use of this block is the same weights, stored once."""
    normalization: Normalization = LayerNormConfig()
    pre_mixer_normalization: Normalization | None = None
    """It replaces `normalization` before the mixer."""
    pre_mlp_normalization: Normalization | None = None
    """It replaces `normalization` before the MLP."""
    post_mixer_normalization: Normalization | None = None
    post_mlp_normalization: Normalization | None = None
    residual_scale: float = 1.0
    """It multiplies what the mixer and the MLP add to the residual stream."""
    output_scale: OptionalParameterConfig = OptionalParameterConfig()
    """This learned factor multiplies the whole residual stream after the block."""
    dropout: TrainingOnly[Probability] = 0.0
    input_block: InputBlockConfig | None = omitted_while(None)
    """Its output is added to the mixer's input, before the norm, but not to the residual stream."""

    @property
    def all_mixers(self) -> list[MixerConfig]:
        """These are the mixers that own tensors, at any depth, that of the input block included."""
        own = list(self.mixer.leaves().values()) if self.mixer else []
        return [*own, self.input_block.mixer] if self.input_block else own

    @property
    def norms(self) -> dict[str, NormalizationConfig]:
        """The keys are the norms' names in the module. An absent mixer or MLP has `NO_NORM`."""
        return {
            "norm_1": (self.mixer and (self.pre_mixer_normalization or self.normalization)) or NO_NORM,
            "norm_2": (self.mlp and (self.pre_mlp_normalization or self.normalization)) or NO_NORM,
            "post_mixer_norm": (self.mixer and self.post_mixer_normalization) or NO_NORM,
            "post_mlp_norm": (self.mlp and self.post_mlp_normalization) or NO_NORM,
        }

    def check(self) -> None:
        if self.mixer is None and self.mlp is None:
            raise reject(None, "a block needs a `mixer`, an `mlp` or both; add one")
        if self.input_block and self.mixer is None:
            raise reject("input_block", "it feeds the block's mixer, and there is none; add a `mixer`")

    def with_defaults(self, defaults: Defaults) -> Self:
        norms = [name for name in BlockConfig.model_fields if name.endswith("normalization")]
        return self.replace(
            mixer=self.mixer and self.mixer.resolve(defaults),
            mlp=self.mlp and self.mlp.resolve(defaults),
            input_block=self.input_block and self.input_block.resolve(defaults),
            output_scale=self.output_scale.resolve(ONES, weight_decay=False),
            **{name: resolve_norm(getattr(self, name)) for name in norms},
        )

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather(
            {
                "output_scale": self.output_scale.tensor(1),
                **{name: norm.tensors(hidden_size) for name, norm in self.norms.items()},
                "input_block": self.input_block.tensors(hidden_size) if self.input_block else None,
                "mixer": self.mixer.tensors(hidden_size) if self.mixer else None,
                "mlp": self.mlp.tensors(hidden_size) if self.mlp else None,
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.layers.block import Block

        return Block(self, hidden_size)
