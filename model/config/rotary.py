"""Rotary position embeddings pair channel i with channel i + half, as in transformers."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field

from blockport.model.config.base import ByType, Positive, Probability, Size, Variant, omitted_while, reject


class RotaryConfig(Variant):
    def resolve(self) -> Self:
        return self

    def frequencies(self, head_size: int) -> list[float]:
        """List each channel pair's angle per position. Any further channels are not rotated."""
        return []

    @property
    def amplitude(self) -> float:
        return 1.0


Rotary = Annotated[RotaryConfig, ByType(default="none")]


class NoRotaryConfig(RotaryConfig):
    type: Literal["none"] = "none"


class ThetaRotaryConfig(RotaryConfig):
    theta: Positive = 10000.0
    rotated_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Rotate only this leading share of each head, as if the head were that narrow."""

    def rotated_size(self, head_size: int) -> int:
        return int(head_size * self.rotated_share)

    def frequencies(self, head_size: int) -> list[float]:
        size = self.rotated_size(head_size)
        return [self.theta ** (-2 * pair / size) for pair in range(size // 2)]


class DefaultRotaryConfig(ThetaRotaryConfig):
    type: Literal["default"] = "default"


class Rotary2DConfig(ThetaRotaryConfig):
    """A patch's row turns the first half of the pairs and its column the second, as in Pixtral.

    The two axes take the usual frequencies in turns.
    """

    type: Literal["default_2d"] = "default_2d"
    shared_frequencies: bool = omitted_while(False)
    """Both axes take the rows' frequencies, as in Fast-LLM's first vision encoder."""

    def frequencies(self, head_size: int) -> list[float]:
        usual = super().frequencies(head_size)
        return usual[::2] + usual[0 if self.shared_frequencies else 1 :: 2]


class ProportionalRotaryConfig(ThetaRotaryConfig):
    """The frequencies are those of the whole head, but only the fastest `partial_rotary_factor` of them rotate."""

    type: Literal["proportional"] = "proportional"
    partial_rotary_factor: Probability = 1.0

    def frequencies(self, head_size: int) -> list[float]:
        kept = round(self.rotated_size(head_size) * self.partial_rotary_factor) // 2
        return [value if pair < kept else 0.0 for pair, value in enumerate(super().frequencies(head_size))]


class LinearRotaryConfig(ThetaRotaryConfig):
    """Positions are interpolated: every frequency is divided by `scale_factor`."""

    type: Literal["linear"] = "linear"
    scale_factor: Positive = 1.0

    def frequencies(self, head_size: int) -> list[float]:
        return [value / self.scale_factor for value in super().frequencies(head_size)]


class ScaledRotaryConfig(ThetaRotaryConfig):
    """Slow frequencies are lowered to reach past the original context, while the fastest are kept."""

    scale_factor: Positive = 8.0
    original_context_length: Size = 8192

    def blend(self, frequency: float, kept: float) -> float:
        kept = min(max(kept, 0.0), 1.0)
        return frequency * (kept + (1 - kept) / self.scale_factor)


class DynamicRotaryConfig(ScaledRotaryConfig):
    """Past `original_context_length`, the base grows with the longest row of the pass. This is dynamic NTK scaling.

    As in transformers, keys that a cache already holds keep the rotation that they got.
    """

    type: Literal["dynamic"] = "dynamic"


class Llama3RotaryConfig(ScaledRotaryConfig):
    type: Literal["llama3"] = "llama3"
    low_frequency_factor: Positive = 1.0
    high_frequency_factor: Positive = 4.0

    def check(self) -> None:
        if self.high_frequency_factor <= self.low_frequency_factor:
            raise reject("high_frequency_factor", f"raise it above low_frequency_factor ({self.low_frequency_factor})")

    def frequencies(self, head_size: int) -> list[float]:
        low, high = self.low_frequency_factor, self.high_frequency_factor
        return [
            self.blend(value, (self.original_context_length * value / math.tau - low) / (high - low))
            for value in super().frequencies(head_size)
        ]


class YarnRotaryConfig(ScaledRotaryConfig):
    type: Literal["yarn"] = "yarn"
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    """It multiplies the rotated queries and keys, and defaults to 0.1 ln(scale_factor) + 1."""

    def check(self) -> None:
        if self.theta == 1:
            raise reject("theta", "must not be 1; use the model's rotary base, such as 10000")

    def resolve(self) -> Self:
        return self.fill(attention_factor=self.amplitude)

    @property
    def amplitude(self) -> float:
        return 0.1 * math.log(self.scale_factor) + 1 if self.attention_factor is None else self.attention_factor

    def frequencies(self, head_size: int) -> list[float]:
        size = self.rotated_size(head_size)

        def pair_that_turns(times: float) -> float:
            return size * math.log(self.original_context_length / (math.tau * times)) / (2 * math.log(self.theta))

        first = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(self.beta_slow)), size - 1)
        return [
            self.blend(value, 1 - (pair - first) / (last - first or 0.001))
            for pair, value in enumerate(super().frequencies(head_size))
        ]
