"""Defaults flow from the model through its blocks to their mixers and MLPs, and each level may change them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

from blockport.model.config.base import NonNegative, TrainingOnly
from blockport.model.config.initialization import NormalInitialization
from blockport.model.config.parameter import LayerConfig, Tensors

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


def known(value: T | None) -> T:
    """Return an option of a resolved config, which cannot be None."""
    if value is None:
        raise ValueError("An option is unset: resolve the config first.")
    return value


@dataclass(frozen=True)
class Defaults:
    hidden_size: int
    add_linear_biases: bool = True
    init_std: float | None = None

    def normal(self, gain: float = 1, fan_in: int | None = None) -> NormalInitialization:
        """Choose a matrix's initialisation: `init_std` if any section set it, else a variance of gain / fan_in."""
        fan_in = fan_in or self.hidden_size
        usual = fan_in**-0.5 if gain == 1 else (gain / fan_in) ** 0.5
        return NormalInitialization(std=usual if self.init_std is None else self.init_std)


class SectionConfig(LayerConfig):
    add_linear_biases: bool | None = None
    """It gives a bias to the linear and convolution layers in this section, unless they say otherwise."""
    init_std: TrainingOnly[NonNegative | None] = None
    """This section's matrices start with this standard deviation, unless they have their own `initialization`."""

    def inherit(self, parent: Defaults) -> tuple[Self, Defaults]:
        """Return this section with its inherited options filled in, and the defaults for its children."""
        section = self.fill(add_linear_biases=parent.add_linear_biases, init_std=parent.init_std)
        return section, Defaults(parent.hidden_size, known(section.add_linear_biases), section.init_std)


class SublayerConfig(SectionConfig):
    """A sublayer is a block, a mixer or an MLP. It maps the hidden state to a tensor of the same shape."""

    def resolve(self, parent: Defaults) -> Self:
        """Return a copy with every default filled in."""
        section, defaults = self.inherit(parent)
        return section.with_defaults(defaults)

    def get_layer(self, hidden_size: int) -> "nn.Module":
        return self.freeze_if_unscaled(self.resolve(Defaults(hidden_size)).build(hidden_size))

    @abstractmethod
    def with_defaults(self, defaults: Defaults) -> Self:
        """Fill in the derived sizes, and resolve each child with the defaults that suit it."""

    @abstractmethod
    def tensors(self, hidden_size: int) -> Tensors:
        """List the tensors of a resolved config, by their names in the module."""

    @abstractmethod
    def build(self, hidden_size: int) -> "nn.Module":
        """Build the module of a resolved config. Import it here, so that the config itself needs no torch."""
