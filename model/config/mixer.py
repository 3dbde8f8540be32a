from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from blockport.model.config.base import ByType, NonNegative, TrainingOnly, Variant, reject
from blockport.model.config.parameter import Tensors
from blockport.model.config.section import Defaults, SublayerConfig

if TYPE_CHECKING:
    from torch import nn


class MixerConfig(Variant, SublayerConfig):
    """A mixer moves information between tokens. To add one, subclass this class and give it a `type`."""

    output_modules: ClassVar[tuple[str, ...]] = ()
    """These name the linear layers whose summed outputs are the mixer's output. Rewrites may scale their weights."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        # A subclass that builds another module may do anything after its parent's last layer.
        if "build" in vars(cls) and "output_modules" not in vars(cls):
            cls.output_modules = ()

    def output_tensors(self, hidden_size: int) -> list[str] | None:
        """Name the weights and biases of the `output_modules`, or return None if any mixer declares none that exist."""
        names = []
        for prefix, leaf in self.leaves().items():
            tensors, modules = leaf.tensors(hidden_size), leaf.output_modules
            if not modules or any(f"{module}.weight" not in tensors for module in modules):
                return None
            names += [prefix + name for name in tensors if name.rpartition(".")[0] in modules]
        return names

    def leaves(self) -> dict[str, "MixerConfig"]:
        """List the mixers that own tensors, by the prefix of their names. Most mixers list only themselves."""
        return {"": self}


Mixer = Annotated[MixerConfig, ByType()]


NamedMixers = Annotated[dict[str, Mixer], Field(min_length=1, max_length=64)]


def _check_names(mixers: dict[str, MixerConfig]) -> None:
    if any(not name or "." in name for name in mixers):
        raise reject("mixers", f"a name must not be empty or hold a dot, found {', '.join(mixers)}; rename that mixer")


def _leaves(mixers: dict[str, MixerConfig]) -> dict[str, MixerConfig]:
    return {
        f"mixers.{name}.{prefix}": leaf for name, mixer in mixers.items() for prefix, leaf in mixer.leaves().items()
    }


class StochasticMixerConfig(MixerConfig):
    """Training draws one of several mixers for each pass, and evaluation uses the main one."""

    type: Literal["stochastic"] = "stochastic"
    mixers: NamedMixers
    main_mixer_name: str | None = None
    """It defaults to the first name in alphabetical order."""
    sampling_weights: TrainingOnly[dict[str, NonNegative] | None] = None
    """By default all mixers are drawn equally often."""

    def check(self) -> None:
        names = ", ".join(self.mixers)
        _check_names(self.mixers)
        if self.main_mixer_name is not None and self.main_mixer_name not in self.mixers:
            raise reject("main_mixer_name", f"expected one of {names}, found {self.main_mixer_name!r}; choose one")
        weights = self.sampling_weights
        if weights is not None and (weights.keys() != self.mixers.keys() or not any(weights.values())):
            raise reject("sampling_weights", f"these weights do not fit; give one to each of {names}, not all zero")

    def with_defaults(self, defaults: Defaults) -> Self:
        mixers = {name: mixer.resolve(defaults) for name, mixer in sorted(self.mixers.items())}
        return self.fill(main_mixer_name=min(self.mixers)).replace(mixers=mixers)

    def leaves(self) -> dict[str, MixerConfig]:
        return _leaves(self.mixers)

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather({f"mixers.{name}": mixer.tensors(hidden_size) for name, mixer in self.mixers.items()})

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.stochastic import StochasticMixer

        return StochasticMixer(self, hidden_size)


class ParallelMixerConfig(MixerConfig):
    """Several mixers run side by side on the same input, and their outputs are added."""

    type: Literal["parallel"] = "parallel"
    mixers: NamedMixers

    def check(self) -> None:
        _check_names(self.mixers)
        if any(isinstance(mixer, StochasticMixerConfig) for mixer in self.mixers.values()):
            raise reject("mixers", "a stochastic mixer cannot be among them; put parallel mixers inside it instead")

    def with_defaults(self, defaults: Defaults) -> Self:
        return self.replace(mixers={name: mixer.resolve(defaults) for name, mixer in sorted(self.mixers.items())})

    def leaves(self) -> dict[str, MixerConfig]:
        return _leaves(self.mixers)

    def tensors(self, hidden_size: int) -> Tensors:
        return self.gather({f"mixers.{name}": mixer.tensors(hidden_size) for name, mixer in self.mixers.items()})

    def build(self, hidden_size: int) -> "nn.Module":
        from blockport.model.mixers.parallel import ParallelMixer

        return ParallelMixer(self, hidden_size)
