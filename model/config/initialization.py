"""These schemes draw fresh parameters with NumPy, so that `blockport init` needs no torch."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from blockport.model.config.base import ByType, NonNegative, Positive, Variant, reject, require_at_most

if TYPE_CHECKING:
    from numpy import float32
    from numpy.random import Generator
    from numpy.typing import NDArray

    Values = NDArray[float32]

Shape = tuple[int, ...]


class InitializationConfig(Variant):
    @abstractmethod
    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        """Draw a whole tensor, or any number of its rows."""


Initialization = Annotated[InitializationConfig, ByType()]


class FillInitialization(InitializationConfig):
    type: Literal["fill"] = "fill"
    value: float = 1.0

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        import numpy as np

        return np.full(shape, self.value, np.float32)


class NormalInitialization(InitializationConfig):
    """Values are drawn from a normal distribution, and clamped to `min` and `max` as in Fast-LLM."""

    type: Literal["normal"] = "normal"
    std: NonNegative = 1.0
    mean: float = 0.0
    min: float | None = None
    max: float | None = None

    def check(self) -> None:
        require_at_most(self, "min", "max")

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        values = generator.standard_normal(shape, "float32")
        values *= self.std
        values += self.mean
        if self.min is not None:
            values.clip(min=self.min, out=values)
        if self.max is not None:
            values.clip(max=self.max, out=values)
        return values


class TruncatedNormalInitialization(InitializationConfig):
    """Values are drawn from a normal distribution, and drawn again if they lie beyond the cutoff."""

    type: Literal["truncated_normal"] = "truncated_normal"
    std: NonNegative = 1.0
    mean: float = 0.0
    cutoff: Positive = 2.0
    """The unit is one standard deviation."""

    def check(self) -> None:
        if self.cutoff < 0.1:
            raise reject("cutoff", "must be at least 0.1; raise it, or use the type `uniform`")

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        values = generator.standard_normal(math.prod(shape), "float32")
        (outside,) = (abs(values) > self.cutoff).nonzero()
        while outside.size:
            values[outside] = generator.standard_normal(outside.size, "float32")
            outside = outside[abs(values[outside]) > self.cutoff]
        values *= self.std
        values += self.mean
        return values.reshape(shape)


class UniformInitialization(InitializationConfig):
    """Values are drawn uniformly between `mean - scale` and `mean + scale`."""

    type: Literal["uniform"] = "uniform"
    scale: NonNegative
    mean: float = 0.0

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        return generator.uniform(self.mean - self.scale, self.mean + self.scale, shape).astype("float32")


class MambaDtBiasInitialization(InitializationConfig):
    """The softplus of the bias is a step size that is drawn log-uniformly."""

    type: Literal["mamba_dt_bias"] = "mamba_dt_bias"
    min_step_size: Positive = 0.001
    max_step_size: Positive = 0.1
    floor: Positive = 0.0001

    def check(self) -> None:
        require_at_most(self, "min_step_size", "max_step_size")

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        import numpy as np

        exponent = generator.uniform(math.log(self.min_step_size), math.log(self.max_step_size), shape)
        step = np.exp(exponent).clip(self.floor)
        return np.asarray(step + np.log(-np.expm1(-step)), np.float32)


class MambaAInitialization(InitializationConfig):
    """The values are log 1, log 2, ... along the last axis, which indexes the state."""

    type: Literal["mamba_a"] = "mamba_a"

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        import numpy as np

        return np.broadcast_to(np.log(np.arange(1, shape[-1] + 1)), shape).astype(np.float32, order="C")


class DecayRateInitialization(InitializationConfig):
    """Each value is the logarithm of a uniformly drawn rate, as `A_log` is in Mamba-2 and the delta rules."""

    type: Literal["decay_rate"] = "decay_rate"
    min: NonNegative = 1.0
    max: Positive = 16.0

    def check(self) -> None:
        require_at_most(self, "min", "max")

    def sample(self, shape: Shape, generator: "Generator") -> "Values":
        import numpy as np

        # Counting down from `max` leaves out `min` itself, whose logarithm may not exist.
        return np.log(self.max - generator.uniform(0, self.max - self.min, shape)).astype(np.float32)


ZEROS = FillInitialization(value=0.0)
ONES = FillInitialization(value=1.0)
