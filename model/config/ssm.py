import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Literal, Self

from blockport.model.config.base import NonNegative, Positive, Size, TrainingOnly, reject, require_multiple
from blockport.model.config.initialization import (
    ONES,
    DecayRateInitialization,
    InitializationConfig,
    MambaAInitialization,
    MambaDtBiasInitialization,
    UniformInitialization,
)
from blockport.model.config.linear import AffineLinearConfig, CausalConv1dConfig, LinearConfig
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.normalization import NO_NORM, Normalization, RMSNormConfig, resolve_norm
from blockport.model.config.parameter import ParameterConfig, Tensors
from blockport.model.config.section import Defaults, known

if TYPE_CHECKING:
    from torch import nn


class SSMConfig(MixerConfig):
    """A state-space mixer projects, convolves, scans, gates and projects back. Each input part has its own layer."""

    d_inner: Size | None = None
    """It defaults to twice hidden_size."""
    state_size: Size = 16
    z_layer: AffineLinearConfig = AffineLinearConfig()
    x_layer: AffineLinearConfig = AffineLinearConfig()
    convolution_layer: CausalConv1dConfig = CausalConv1dConfig()
    d_weight: ParameterConfig = ParameterConfig()
    output_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def inner(self) -> int:
        return known(self.d_inner)

    @property
    @abstractmethod
    def input_parts(self) -> dict[str, int]:
        """These are the widths of the input projection's parts. `x_layer` configures part `x`, and so on."""

    @property
    @abstractmethod
    def convolved(self) -> int:
        """The convolution covers this many channels."""

    def input_layer(self, part: str) -> AffineLinearConfig:
        layer: AffineLinearConfig = getattr(self, f"{part}_layer")
        return layer

    def with_common_defaults(
        self, defaults: Defaults, inputs: InitializationConfig, output: InitializationConfig
    ) -> Self:
        biased = defaults.add_linear_biases
        return self.replace(
            **{f"{part}_layer": self.input_layer(part).resolve(inputs, biased) for part in self.input_parts},
            convolution_layer=self.convolution_layer.resolve(self.convolved, biased),
            d_weight=self.d_weight.resolve(ONES, weight_decay=False),
            output_layer=self.output_layer.resolve(output, biased),
        )

    def common_tensors(self, hidden_size: int) -> dict[str, Tensors]:
        parts = self.input_parts.items()
        return {
            **{f"in_proj.{part}": self.input_layer(part).tensors(hidden_size, width) for part, width in parts},
            "convolution": self.convolution_layer.tensors(self.convolved),
            "out_proj": self.output_layer.tensors(self.inner, hidden_size),
        }


class SelectiveScanConfig(SSMConfig):
    """The selective scan has a decay for each channel and state entry, and a low-rank step size."""

    dt_rank: Size | None = None
    """It defaults to hidden_size / 16, rounded up."""
    dt_layer: AffineLinearConfig = AffineLinearConfig()
    a_log_weight: ParameterConfig = ParameterConfig()

    def with_sizes(self, hidden_size: int) -> Self:
        return self.fill(d_inner=2 * hidden_size, dt_rank=math.ceil(hidden_size / 16))

    def with_scan_defaults(self, defaults: Defaults, dt_weight: InitializationConfig) -> Self:
        return self.replace(
            dt_layer=self.dt_layer.resolve(dt_weight, defaults.add_linear_biases, MambaDtBiasInitialization()),
            a_log_weight=self.a_log_weight.resolve(MambaAInitialization(), weight_decay=False),
        )

    def scan_tensors(self, hidden_size: int, **others: Tensors) -> Tensors:
        return self.gather(
            {
                **self.common_tensors(hidden_size),
                **others,
                "dt_proj": self.dt_layer.tensors(known(self.dt_rank), self.inner),
                "A_log": self.a_log_weight.tensor(self.inner, self.state_size),
                "D": self.d_weight.tensor(self.inner),
            }
        )


class MambaConfig(SelectiveScanConfig):
    """Mamba 1 computes the step size, B and C from the convolved input."""

    output_modules = ("out_proj",)

    type: Literal["mamba"] = "mamba"
    x_projection_layer: LinearConfig = LinearConfig()
    dt_norm: Normalization | None = None
    b_norm: Normalization | None = None
    c_norm: Normalization | None = None

    @property
    def input_parts(self) -> dict[str, int]:
        return {"x": self.inner, "z": self.inner}

    @property
    def convolved(self) -> int:
        return self.inner

    def with_defaults(self, defaults: Defaults) -> Self:
        config = self.with_sizes(defaults.hidden_size)
        outer, inner = defaults.normal(2), defaults.normal(2, config.inner)
        config = config.replace(
            convolution_layer=self.convolution_layer.resolve(config.inner, defaults.add_linear_biases, weight=inner),
            x_projection_layer=self.x_projection_layer.resolve(inner),
            **{name: resolve_norm(getattr(self, name)) for name in ("dt_norm", "b_norm", "c_norm")},
        )
        return config.with_common_defaults(defaults, outer, outer).with_scan_defaults(defaults, inner)

    def tensors(self, hidden_size: int) -> Tensors:
        rank = known(self.dt_rank)
        return self.scan_tensors(
            hidden_size,
            x_proj=self.x_projection_layer.tensors(self.inner, rank + 2 * self.state_size),
            dt_norm=(self.dt_norm or NO_NORM).tensors(rank),
            b_norm=(self.b_norm or NO_NORM).tensors(self.state_size),
            c_norm=(self.c_norm or NO_NORM).tensors(self.state_size),
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.mamba import Mamba

        return Mamba(self, hidden_size)


class Mamba2Config(SelectiveScanConfig):
    """Fast-LLM's Mamba 2 is a Mamba 1 scan with grouped B and C, whose dt bias counts twice."""

    output_modules = ("out_proj",)

    type: Literal["mamba_2"] = "mamba_2"
    d_xb: Size | None = None
    """x and B have this width before they are repeated. It defaults to hidden_size."""
    repeat_kv_before_conv: bool = True
    b_layer: AffineLinearConfig = AffineLinearConfig()
    c_layer: AffineLinearConfig = AffineLinearConfig()
    dt_input_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def input_parts(self) -> dict[str, int]:
        return {"z": self.inner, "x": known(self.d_xb), "b": known(self.d_xb), "c": self.inner}

    @property
    def convolved(self) -> int:
        return self.inner if self.repeat_kv_before_conv else known(self.d_xb)

    def check(self) -> None:
        require_multiple(self, "d_xb", "state_size")
        require_multiple(self, "d_inner", "d_xb")

    def with_defaults(self, defaults: Defaults) -> Self:
        config = self.with_sizes(defaults.hidden_size).fill(d_xb=defaults.hidden_size)
        return (
            config.with_common_defaults(defaults, defaults.normal(2), defaults.normal(2, config.inner))
            .with_scan_defaults(defaults, UniformInitialization(scale=known(config.dt_rank) ** -0.5))
            .replace(dt_input_layer=self.dt_input_layer.resolve(defaults.normal(2), defaults.add_linear_biases))
        )

    def tensors(self, hidden_size: int) -> Tensors:
        return self.scan_tensors(hidden_size, dt_in_proj=self.dt_input_layer.tensors(hidden_size, known(self.dt_rank)))

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.mamba_2 import Mamba2

        return Mamba2(self, hidden_size)


class DiscreteMamba2Config(SSMConfig):
    """Llamba's mixer has one decay for each head, and no step size on the input."""

    output_modules = ("out_proj",)

    type: Literal["discrete_mamba_2"] = "discrete_mamba_2"
    n_qk_heads: Size = 32
    n_v_heads: Size = 32
    chunk_size: TrainingOnly[Size] = 256
    """It is a hint for kernels, and does not change the result."""
    b_layer: AffineLinearConfig = AffineLinearConfig()
    c_layer: AffineLinearConfig = AffineLinearConfig()
    a_layer: AffineLinearConfig = AffineLinearConfig()

    @property
    def input_parts(self) -> dict[str, int]:
        grouped = self.n_qk_heads * self.state_size
        return {"x": self.inner, "b": grouped, "c": grouped, "z": self.inner, "a": self.n_v_heads}

    @property
    def convolved(self) -> int:
        return self.inner + 2 * self.n_qk_heads * self.state_size

    def check(self) -> None:
        require_multiple(self, "d_inner", "n_v_heads")
        require_multiple(self, "n_v_heads", "n_qk_heads")

    def with_defaults(self, defaults: Defaults) -> Self:
        config = self.fill(d_inner=2 * defaults.hidden_size)
        weight = defaults.normal(2, config.inner)
        # The gate of this mixer has a bias even where the other parts have none.
        config = config.replace(z_layer=self.z_layer.resolve(weight, add_bias=True))
        return config.with_common_defaults(defaults, weight, weight)

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather({**self.common_tensors(hidden_size), "D": self.d_weight.tensor(self.n_v_heads)})

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.discrete_mamba_2 import DiscreteMamba2

        return DiscreteMamba2(self, hidden_size)


class SSDConfig(SSMConfig):
    """The Mamba-2 of Dao and Gu has a step size and a decay for each head, and a gated norm for each group."""

    output_modules = ("out_proj",)

    type: Literal["ssd"] = "ssd"
    state_size: Size = 128
    head_size: Size = 64
    head_groups: Size = 1
    """Each group of heads has its own B and C, and its output is normalised separately."""
    chunk_size: TrainingOnly[Size] = 256
    """It is a hint for kernels, and does not change the result."""
    min_step_size: NonNegative = 0.0
    max_step_size: Positive | None = None
    normalization: RMSNormConfig | None = RMSNormConfig()
    norm_before_gate: bool = False
    b_layer: AffineLinearConfig = AffineLinearConfig()
    c_layer: AffineLinearConfig = AffineLinearConfig()
    dt_layer: AffineLinearConfig = AffineLinearConfig()
    dt_bias_weight: ParameterConfig = ParameterConfig()
    a_log_weight: ParameterConfig = ParameterConfig()

    @property
    def heads(self) -> int:
        return self.inner // self.head_size

    @property
    def input_parts(self) -> dict[str, int]:
        grouped = self.head_groups * self.state_size
        return {"z": self.inner, "x": self.inner, "b": grouped, "c": grouped, "dt": self.heads}

    @property
    def convolved(self) -> int:
        return self.inner + 2 * self.head_groups * self.state_size

    def check(self) -> None:
        require_multiple(self, "d_inner", "head_size")
        if self.d_inner and self.heads % self.head_groups:
            raise reject("head_groups", f"there are {self.heads} heads (d_inner / head_size); use a divisor of that")
        if self.max_step_size is not None and self.max_step_size < self.min_step_size:
            raise reject("max_step_size", f"must not be below min_step_size ({self.min_step_size}); change either")

    def with_defaults(self, defaults: Defaults) -> Self:
        config = self.fill(d_inner=2 * defaults.hidden_size)
        return config.with_common_defaults(defaults, defaults.normal(), defaults.normal(1, config.inner)).replace(
            normalization=resolve_norm(self.normalization),
            dt_bias_weight=self.dt_bias_weight.resolve(MambaDtBiasInitialization(), weight_decay=False),
            a_log_weight=self.a_log_weight.resolve(DecayRateInitialization(), weight_decay=False),
        )

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather(
            {
                **self.common_tensors(hidden_size),
                "dt_bias": self.dt_bias_weight.tensor(self.heads),
                "A_log": self.a_log_weight.tensor(self.heads),
                "D": self.d_weight.tensor(self.heads),
                "norm": (self.normalization or NO_NORM).tensors(self.inner),
            }
        )

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.ssd import SSD

        return SSD(self, hidden_size)
