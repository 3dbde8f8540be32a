from typing import TYPE_CHECKING, Literal, Self

from blockport.model.config.base import (
    NonNegative,
    Positive,
    Probability,
    Size,
    TrainingOnly,
    omitted_while,
    reject,
    require_multiple,
)
from blockport.model.config.linear import AffineLinearConfig, CausalConv1dConfig
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.normalization import NO_NORM, Normalization, resolve_norm
from blockport.model.config.parameter import Tensors
from blockport.model.config.rotary import NoRotaryConfig, Rotary, Rotary2DConfig, ThetaRotaryConfig
from blockport.model.config.section import Defaults, known

if TYPE_CHECKING:
    from torch import nn


class AttentionConfig(MixerConfig):
    output_modules = ("dense",)

    type: Literal["attention"] = "attention"
    heads: Size = 8
    head_groups: Size | None = None
    """This many key and value heads exist. It defaults to `heads`."""
    head_size: Size | None = None
    """It defaults to hidden_size / heads."""
    rotary: Rotary = NoRotaryConfig()
    window_size: Size | None = None
    """A token sees this many keys, its own included."""
    softmax_scale_power: NonNegative = 0.5
    """Scores are divided by head_size to this power."""
    softmax_scale: Positive | None = None
    """If set, scores are multiplied by this instead."""
    shared_key_value: bool = False
    """Use the keys, before their norm and rotation, as the values."""
    dropout: TrainingOnly[Probability] = 0.0
    query_layer: AffineLinearConfig = AffineLinearConfig()
    key_layer: AffineLinearConfig = AffineLinearConfig()
    value_layer: AffineLinearConfig = AffineLinearConfig()
    dense_layer: AffineLinearConfig = AffineLinearConfig()
    convolution_layer: CausalConv1dConfig | None = None
    """It covers the queries, keys and values, in that order, before their norms and rotation."""
    query_norm: Normalization | None = None
    key_norm: Normalization | None = None
    value_norm: Normalization | None = None
    norm_across_heads: bool = omitted_while(False)
    """Each of those three norms takes all heads as one vector, instead of one head at a time."""
    output_gate_layer: AffineLinearConfig | None = omitted_while(None)
    """If set, the sigmoid of this projection of the input multiplies each channel of the heads' outputs."""
    causal: bool = omitted_while(True)
    """In a vision encoder this may be false, and every patch then sees its whole image."""

    @property
    def score_scale(self) -> float:
        return self.softmax_scale or float(known(self.head_size) ** -self.softmax_scale_power)

    @property
    def widths(self) -> list[int]:
        """These are the widths of the queries, the keys and, unless `shared_key_value` is set, the values."""
        keys = known(self.head_groups) * known(self.head_size)
        return [self.heads * known(self.head_size), *[keys] * (1 if self.shared_key_value else 2)]

    @property
    def norm_sizes(self) -> tuple[int, int]:
        """These are the widths of the queries' norm, and of the keys' and the values' norms."""
        queries, keys, *_ = self.widths if self.norm_across_heads else [known(self.head_size)] * 2
        return queries, keys

    def check(self) -> None:
        require_multiple(self, "heads", "head_groups")
        if self.head_size and isinstance(self.rotary, ThetaRotaryConfig):
            rotated = self.rotary.rotated_size(self.head_size)
            if rotated % 2:
                raise reject("head_size", f"rotary cannot pair {rotated} channels; make their number even")
            if rotated % 4 and isinstance(self.rotary, Rotary2DConfig):
                raise reject("head_size", f"two axes cannot share {rotated} channels; make it a multiple of 4")
        if self.window_size and not self.causal:
            raise reject("window_size", "attention that is not causal has no window; remove this key")

    def with_defaults(self, defaults: Defaults) -> Self:
        layers = {
            name: getattr(self, name).resolve(defaults.normal(), defaults.add_linear_biases)
            for name in ("query_layer", "key_layer", "value_layer", "dense_layer")
        }
        norms = {name: resolve_norm(getattr(self, name)) for name in ("query_norm", "key_norm", "value_norm")}
        sized = self.fill(head_groups=self.heads, head_size=max(defaults.hidden_size // self.heads, 1))
        if convolution := self.convolution_layer:
            layers["convolution_layer"] = convolution.resolve(sum(sized.widths), defaults.add_linear_biases, "identity")
        if gate := self.output_gate_layer:
            layers["output_gate_layer"] = gate.resolve(defaults.normal(), defaults.add_linear_biases)
        return sized.replace(rotary=self.rotary.resolve(), **layers, **norms)

    def tensors(self, hidden_size: int) -> Tensors:
        (queries, keys, *_), (query_norm_size, key_norm_size) = self.widths, self.norm_sizes
        return self.gather(
            {
                "query": self.query_layer.tensors(hidden_size, queries),
                "key": self.key_layer.tensors(hidden_size, keys),
                "value": None if self.shared_key_value else self.value_layer.tensors(hidden_size, keys),
                "convolution": self.convolution_layer.tensors(sum(self.widths)) if self.convolution_layer else None,
                "query_norm": (self.query_norm or NO_NORM).tensors(query_norm_size),
                "key_norm": (self.key_norm or NO_NORM).tensors(key_norm_size),
                "value_norm": (self.value_norm or NO_NORM).tensors(key_norm_size),
                "output_gate": self.output_gate_layer.tensors(hidden_size, queries) if self.output_gate_layer else None,
                "dense": self.dense_layer.tensors(queries, hidden_size),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.attention import Attention

        return Attention(self, hidden_size)
