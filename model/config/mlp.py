from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from blockport.model.config.base import (
    Activation,
    ByType,
    NonNegative,
    Size,
    TrainingOnly,
    Variant,
    omitted_while,
    reject,
)
from blockport.model.config.initialization import ONES, ZEROS
from blockport.model.config.linear import AffineLinearConfig, LinearConfig
from blockport.model.config.normalization import NO_NORM, Normalization, resolve_norm
from blockport.model.config.parameter import OptionalParameterConfig, Tensors
from blockport.model.config.section import Defaults, SublayerConfig, known

if TYPE_CHECKING:
    from torch import nn

MAX_EXPERTS = 65536


class MLPBaseConfig(Variant, SublayerConfig):
    pre_norm: Normalization | None = None
    post_norm: Normalization | None = None

    def leaves(self) -> dict[str, "FeedForwardConfig"]:
        """List the parts that have a `layer_1` and a `layer_2`, by the prefix of their tensors' names."""
        return {"": self} if isinstance(self, FeedForwardConfig) else {}

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.replace(pre_norm=resolve_norm(self.pre_norm), post_norm=resolve_norm(self.post_norm))

    def norm_tensors(self, hidden_size: int, output_size: int | None = None) -> dict[str, Tensors]:
        return {
            "pre_norm": (self.pre_norm or NO_NORM).tensors(hidden_size),
            "post_norm": (self.post_norm or NO_NORM).tensors(output_size or hidden_size),
        }


AnyMLP = Annotated[MLPBaseConfig, ByType(default="mlp")]


class FeedForwardConfig(MLPBaseConfig):
    intermediate_size: Size | None = None
    """It is the inner width of the MLP or of each expert, and defaults to four times hidden_size."""
    gated: bool = False
    """If so, the rows of `layer_1` are the gate's and then the up projection's."""
    activation: Activation | None = None
    """It defaults to silu if `gated` is set, and to gelu otherwise."""

    @property
    def output_module(self) -> str:
        """This names the last linear layer, which only an output gate and `post_norm` follow."""
        return "layer_2"

    @property
    def width(self) -> int:
        return known(self.intermediate_size)

    @property
    def layer_1_size(self) -> int:
        return self.width * (2 if self.gated else 1)

    def with_defaults(self, defaults: Defaults) -> Self:
        config = super().with_defaults(defaults)
        return config.fill(intermediate_size=4 * defaults.hidden_size, activation="silu" if self.gated else "gelu")


class MLPConfig(FeedForwardConfig):
    type: Literal["mlp"] = "mlp"
    layer_1: AffineLinearConfig = AffineLinearConfig()
    layer_2: AffineLinearConfig = AffineLinearConfig()
    output_gate_layer: AffineLinearConfig | None = omitted_while(None)
    """If set, it projects each token's input to one number, whose sigmoid multiplies the output of `layer_2`."""
    gate_multiplier: float = omitted_while(1.0)
    """In a gated MLP, this constant multiplies the gate before its activation."""

    def check(self) -> None:
        if self.gate_multiplier != 1 and not self.gated:
            raise reject("gate_multiplier", "this MLP has no gate; set `gated`, or use layer_1.output_multiplier")

    def with_defaults(self, defaults: Defaults) -> Self:
        config, gate = super().with_defaults(defaults), self.output_gate_layer
        return config.replace(
            layer_1=self.layer_1.resolve(defaults.normal(), defaults.add_linear_biases),
            layer_2=self.layer_2.resolve(defaults.normal(), defaults.add_linear_biases),
            output_gate_layer=gate and gate.resolve(defaults.normal(), defaults.add_linear_biases),
        )

    def tensors(self, hidden_size: int, output_size: int | None = None) -> Tensors:
        """Only the adapter of a vision encoder has an `output_size` of its own."""
        return self.gather(
            {
                "layer_1": self.layer_1.tensors(hidden_size, self.layer_1_size),
                "layer_2": self.layer_2.tensors(self.width, output_size or hidden_size),
                "output_gate": self.output_gate_layer.tensors(hidden_size, 1) if self.output_gate_layer else None,
                **self.norm_tensors(hidden_size, output_size),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.layers.mlp import MLP

        return MLP(self, hidden_size)


class MoEConfig(FeedForwardConfig):
    type: Literal["moe"] = "moe"
    add_linear_biases: Literal[False] = False
    """Experts have no biases."""
    experts: Annotated[int, Field(gt=0, le=MAX_EXPERTS)] = 2
    """The count includes the shared experts."""
    shared_experts: Annotated[int, Field(ge=0)] = 0
    """Every token uses the last this many experts with weight 1. As in Fast-LLM, `sinkhorn` leaves them out."""
    experts_per_token: Size = 1
    routing: Literal["aux_loss", "sinkhorn", "softmax", "sigmoid"] = "aux_loss"
    """The chosen experts are weighted by a softmax over them (`aux_loss`), a softmax over all (`softmax`) or a sigmoid
    each (`sigmoid`). `sinkhorn` is `softmax`, or `sigmoid` for a single expert, and balances the load in training."""
    normalize_weights: bool = False
    """Divide the weights of the chosen experts by their sum."""
    weight_sum_epsilon: NonNegative = omitted_while(1e-20)
    """`normalize_weights` adds this to the sum."""
    routed_scale: float = 1.0
    """It multiplies the weights of the chosen experts."""
    expert_groups: Size = 1
    groups_per_token: Size = 1
    """A token chooses only within the groups whose two best experts score highest."""
    auxiliary_loss_coefficient: TrainingOnly[NonNegative] = 0.01
    z_loss_coefficient: TrainingOnly[NonNegative] = 0.0
    jitter_eps: TrainingOnly[NonNegative] = 0.0
    layer_1: LinearConfig = LinearConfig()
    layer_2: LinearConfig = LinearConfig()
    latent_size: Size | None = None
    """If set, the experts work at this width, between two projections that they share. The router does not."""
    latent_input_layer: AffineLinearConfig | None = None
    latent_output_layer: AffineLinearConfig | None = None
    router: LinearConfig = LinearConfig()
    router_normalization: Normalization | None = None
    router_input_scale: float = 1.0
    router_scale: OptionalParameterConfig = OptionalParameterConfig()
    router_per_expert_scale: OptionalParameterConfig = OptionalParameterConfig()
    router_selection_bias: OptionalParameterConfig = OptionalParameterConfig()
    """It is added to the scores to choose experts, but not to weight them, so it gets no gradient."""

    @property
    def output_module(self) -> str:
        return "latent_out" if self.latent_size else "layer_2"

    @property
    def routed_experts(self) -> int:
        return self.experts - self.shared_experts

    def check(self) -> None:
        if self.routed_experts % self.expert_groups or self.groups_per_token > self.expert_groups:
            raise reject("expert_groups", "does not fit; use a divisor of the routed experts, groups_per_token or more")
        eligible = self.routed_experts // self.expert_groups * self.groups_per_token
        if self.experts_per_token > eligible:
            raise reject("experts_per_token", f"only {max(eligible, 0)} experts can be chosen; lower it or add some")

    def with_defaults(self, defaults: Defaults) -> Self:
        config = super().with_defaults(defaults)
        return config.replace(
            **{name: getattr(self, name).resolve(defaults.normal()) for name in ("layer_1", "layer_2", "router")},
            **{name: self._latent(name, defaults) for name in ("latent_input_layer", "latent_output_layer")},
            router_normalization=resolve_norm(self.router_normalization),
            router_scale=self.router_scale.resolve(ONES, weight_decay=False),
            router_per_expert_scale=self.router_per_expert_scale.resolve(ONES, weight_decay=False),
            router_selection_bias=self.router_selection_bias.resolve(ZEROS, weight_decay=False),
        )

    def _latent(self, name: str, defaults: Defaults) -> AffineLinearConfig | None:
        layer = getattr(self, name) or AffineLinearConfig()
        return layer.resolve(defaults.normal(), add_bias=False) if self.latent_size else None

    def tensors(self, hidden_size: int) -> Tensors:
        size, down, up = self.latent_size or hidden_size, self.latent_input_layer, self.latent_output_layer
        return self.gather(
            {
                "layer_1": self.layer_1.tensors(size, self.layer_1_size, (self.experts,)),
                "layer_2": self.layer_2.tensors(self.width, size, (self.experts,)),
                "latent_in": down.tensors(hidden_size, size) if down else None,
                "latent_out": up.tensors(size, hidden_size) if up else None,
                "router": self.router.tensors(hidden_size, self.routed_experts),
                "router_normalization": (self.router_normalization or NO_NORM).tensors(hidden_size),
                "router_scale": self.router_scale.tensor(hidden_size),
                "router_per_expert_scale": self.router_per_expert_scale.tensor(self.experts),
                "router_selection_bias": self.router_selection_bias.tensor(self.routed_experts),
                **self.norm_tensors(hidden_size),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.layers.moe import MixtureOfExperts

        return MixtureOfExperts(self, hidden_size)


class HybridMoEConfig(MLPBaseConfig):
    """The outputs of a dense MLP and a mixture of experts are added."""

    type: Literal["hybrid_moe"] = "hybrid_moe"
    dense: MLPConfig = MLPConfig()
    routed: MoEConfig = MoEConfig()

    def leaves(self) -> dict[str, FeedForwardConfig]:
        return {"dense.": self.dense, "routed.": self.routed}

    def with_defaults(self, defaults: Defaults) -> Self:
        config = super().with_defaults(defaults)
        return config.replace(dense=self.dense.resolve(defaults), routed=self.routed.resolve(defaults))

    def tensors(self, hidden_size: int) -> Tensors:
        parts = {"dense": self.dense.tensors(hidden_size), "routed": self.routed.tensors(hidden_size)}
        return self.gather({**parts, **self.norm_tensors(hidden_size)})

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.layers.moe import HybridMoE

        return HybridMoE(self, hidden_size)
