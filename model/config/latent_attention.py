from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from blockport.model.config.attention import AttentionConfig
from blockport.model.config.base import Positive, Probability, Size, TrainingOnly, reject
from blockport.model.config.linear import AffineLinearConfig, LinearConfig
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.normalization import NO_NORM, Normalization, RMSNormConfig
from blockport.model.config.parameter import Tensors
from blockport.model.config.rotary import NoRotaryConfig, Rotary, ThetaRotaryConfig
from blockport.model.config.section import Defaults, known

if TYPE_CHECKING:
    from torch import nn


class LatentAttentionConfig(MixerConfig):
    """Latent attention makes the keys and values of all heads from one narrow vector, which is all that it caches."""

    output_modules = ("dense",)

    type: Literal["latent_attention"] = "latent_attention"
    heads: Size = 8
    key_value_rank: Size = 128
    """The latent vector has this width."""
    query_rank: Size | None = None
    """If set, the queries also pass through a normed vector, of this width."""
    head_size: Size = 64
    """Each head makes this many key channels from the latent vector. They are not rotated."""
    shared_key_size: Annotated[int, Field(ge=0, lt=2**31)] = 32
    """Each key ends in this many further channels, which bypass the latent vector and are the same in all heads."""
    value_head_size: Size | None = None
    """It defaults to `head_size`."""
    rotary: Rotary = NoRotaryConfig()
    """It rotates the shared channels of the keys, and the channels of the queries that meet them."""
    interleaved_rotary: bool = False
    """Rotate pairs of neighbouring channels, instead of pairing channel i with channel i + half."""
    window_size: Size | None = None
    """A token sees this many keys, its own included."""
    softmax_scale: Positive | None = None
    """It multiplies the scores, and defaults to one over the square root of head_size + shared_key_size."""
    dropout: TrainingOnly[Probability] = 0.0
    normalization: Normalization = RMSNormConfig()
    """The latent vector has this norm, and so has that of the queries."""
    query_down_layer: AffineLinearConfig | None = None
    query_layer: LinearConfig = LinearConfig()
    key_value_down_layer: AffineLinearConfig = AffineLinearConfig()
    """Its rows are those of the latent vector, and then those of the shared key channels."""
    key_value_layer: LinearConfig = LinearConfig()
    """Its rows are the first head's keys and values, then the second head's, and so on."""
    dense_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def key_size(self) -> int:
        return self.head_size + self.shared_key_size

    @property
    def score_scale(self) -> float:
        return self.softmax_scale or float(self.key_size**-0.5)

    def check(self) -> None:
        if isinstance(self.rotary, ThetaRotaryConfig):
            rotated = self.rotary.rotated_size(self.shared_key_size)
            if rotated % 2 or not rotated:
                raise reject("shared_key_size", f"rotary cannot pair {rotated} channels; use an even number above 0")

    def with_defaults(self, defaults: Defaults) -> Self:
        biased = defaults.add_linear_biases
        query_down = self.query_down_layer or AffineLinearConfig()
        return self.fill(value_head_size=self.head_size, softmax_scale=self.score_scale).replace(
            rotary=self.rotary.resolve(),
            normalization=self.normalization.resolve(),
            query_down_layer=query_down.resolve(defaults.normal(), biased) if self.query_rank else None,
            query_layer=self.query_layer.resolve(defaults.normal(fan_in=self.query_rank)),
            key_value_down_layer=self.key_value_down_layer.resolve(defaults.normal(), biased),
            key_value_layer=self.key_value_layer.resolve(defaults.normal(fan_in=self.key_value_rank)),
            dense_layer=self.dense_layer.resolve(defaults.normal(), biased),
        )

    def tensors(self, hidden_size: int) -> Tensors:
        rank, values = self.key_value_rank, known(self.value_head_size)
        query_input, query_down = self.query_rank or hidden_size, self.query_down_layer
        return self.gather(
            {
                "query_down": query_down.tensors(hidden_size, query_input) if query_down else None,
                "query_norm": (self.normalization if query_down else NO_NORM).tensors(query_input),
                "query": self.query_layer.tensors(query_input, self.heads * self.key_size),
                "key_value_down": self.key_value_down_layer.tensors(hidden_size, rank + self.shared_key_size),
                "key_value_norm": self.normalization.tensors(rank),
                "key_value": self.key_value_layer.tensors(rank, self.heads * (self.head_size + values)),
                "dense": self.dense_layer.tensors(self.heads * values, hidden_size),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.latent_attention import LatentAttention

        return LatentAttention(self, hidden_size)


AnyAttentionConfig = AttentionConfig | LatentAttentionConfig
"""These mixers take a softmax over earlier tokens. Each has `heads`, `rotary`, `window_size` and `score_scale`."""
