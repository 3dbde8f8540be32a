"""This module measures how far apart two results are, and how far apart rounding alone would put them.

The second distance is called noise. It is measured by running the same code again on a slightly perturbed input.
"""

import math
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

EPSILON = torch.finfo(torch.float32).eps

# A tolerance is measured noise times one of these. Noise is sampled once, so they allow for a lucky sample.
BLOCK_MARGIN = 16
OTHER_CODE_MARGIN = 24
"""This margin is wider because other code reorders every operation, and a conversion reorders only a few."""
END_TO_END_MARGIN = 64
"""This margin is wide because a deep model may amplify an error more than the one sample of noise."""
HALF_PRECISION_MARGIN = 4
"""This margin is narrow because the noise of a real half-precision run is large enough to hide faults."""


def jitter(x: Tensor) -> Tensor:
    """Move each value by about one rounding error, which also changes every rounding that follows."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(x.numel()), dtype=torch.float32)
    return x + x * (EPSILON * noise.to(x.device))


def largest(values: Tensor) -> float:
    """Return the maximum. NaN counts as infinite, so that it exceeds every tolerance."""
    value = float(values.max()) if values.numel() else 0.0
    return math.inf if math.isnan(value) else value


@dataclass(frozen=True)
class Difference:
    """A difference holds two numbers for each token: the largest absolute error, and the largest absolute value."""

    errors: Tensor
    sizes: Tensor

    @classmethod
    def between(cls, first: Tensor, second: Tensor) -> "Difference":
        first, second = first.flatten(0, -2).float(), second.flatten(0, -2).float()
        return cls((first - second).abs_().amax(1), torch.maximum(first.abs().amax(1), second.abs().amax(1)))

    def join(self, other: "Difference | None") -> "Difference":
        """Merge with the difference over another range of columns of the same tokens."""
        if other is None:
            return self
        return Difference(torch.maximum(self.errors, other.errors), torch.maximum(self.sizes, other.sizes))

    def only(self, tokens: Tensor) -> "Difference":
        return Difference(self.errors[tokens], self.sizes[tokens])

    @property
    def absolute(self) -> float:
        return largest(self.errors)

    @property
    def relative_errors(self) -> Tensor:
        """Return each token's error relative to its own size, or to the median size if that is larger.

        Trained models have a few huge tokens, which must not mask the rest. Nor may a tiny token dominate.
        """
        return self.errors / torch.maximum(self.sizes, self.sizes.median()).clamp(min=torch.finfo(torch.float32).tiny)

    @property
    def relative(self) -> float:
        return largest(self.relative_errors)

    @property
    def relative_noise(self) -> float:
        return max(self.relative, EPSILON)

    @property
    def absolute_noise(self) -> float:
        return max(self.absolute, EPSILON * largest(self.sizes))


class Figures(TypedDict):
    max_error: float
    kl_divergence: float
    top1_agreement: float


class Agreement:
    """This class compares two sets of logits, which arrive one range of the vocabulary at a time."""

    difference: Difference

    def __init__(self) -> None:
        self._columns = 0

    def add(self, first: Tensor, second: Tensor) -> None:
        both = torch.stack([first.flatten(0, -2), second.flatten(0, -2)]).double()
        difference, (best, choice), mass = Difference.between(first, second), both.max(2), both.logsumexp(2)
        shift = (both[0].softmax(1) * (both[0] - both[1])).sum(1)
        if not self._columns:
            self.difference, self._best, self._choice, self._mass, self._shift = difference, best, choice, mass, shift
        else:
            self.difference = difference.join(self.difference)
            self._choice = torch.where(best > self._best, choice + self._columns, self._choice)
            self._best = torch.maximum(best, self._best)
            self._mass = torch.logaddexp(mass, self._mass)
            self._shift = self._shift.lerp(shift, (mass[0] - self._mass[0]).exp())
        self._columns += first.size(-1)

    def divergences(self) -> Tensor:
        """Return the KL divergence of the two predictions for each token."""
        return (self._shift - self._mass[0] + self._mass[1]).clamp(min=0)

    def matches(self) -> Tensor:
        """Tell for each token whether both sides predict the same likeliest token."""
        return (self._choice[0] == self._choice[1]) & self.difference.errors.isfinite()


def summarize(heads: list[Agreement], tokens: Tensor | slice = slice(None)) -> Figures:
    return Figures(
        max_error=max(largest(head.difference.errors[tokens]) for head in heads),
        kl_divergence=float(torch.cat([head.divergences()[tokens] for head in heads]).mean()),
        top1_agreement=float(torch.cat([head.matches()[tokens] for head in heads]).double().mean()),
    )
