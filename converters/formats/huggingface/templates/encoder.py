"""An encoder record describes what a vision-language type adds to the text type inside it.

Its templates see the config turned inside out: the text type's keys are at the top, as that type expects them, and
the keys that were around them are under `OUTER`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import Draft, cause_of
from blockport.converters.core.option_names import option
from blockport.converters.core.output import UnfitError
from blockport.converters.formats.huggingface.templates.keys import Keys, Template, read_template, write_template
from blockport.converters.formats.huggingface.templates.parts import round_up
from blockport.errors import ConfigError
from blockport.model.config import ModelConfig, VisionEncoderConfig
from blockport.model.config.section import known
from blockport.model.config.vision import ENCODER

OUTER = "outer"
_USUAL_EDGE = 1024


def token_edge(vision: VisionEncoderConfig) -> int:
    """Return the side of one image token, in pixels. A processor rounds an image's sides up to a multiple of it."""
    return vision.embeddings.patch_height * (vision.merger.size if vision.merger else 1)


def text_only_advice() -> str:
    return f"To take its language model alone, use {option('text_only')} when you convert it"


@dataclass(frozen=True)
class Fixed:
    """A key must have this value, since the native encoder has no setting for another."""

    value: Any
    assumed: Any
    """The type has this value if the key is absent."""
    why: str


@dataclass(frozen=True, kw_only=True)
class Encoder:
    name: str
    """This is the `model_type` of the whole model."""
    architecture: str
    template: Template
    block: Template
    """All blocks of the encoder are alike."""
    fixed: Mapping[str, Fixed]
    edge_key: str
    """This key limits an image's sides. Past it, the type's code may give patches wrong positions, without an error."""
    respell: Callable[[Keys], None] = lambda _: None
    derived: Callable[[ModelConfig], Mapping[str, Any]] = lambda _: {}
    """It returns the keys that the type's code needs, but which decide nothing about the logits."""
    limits: Callable[[ModelConfig], Iterator[str]] = lambda _: iter(())

    def read(self, keys: Keys, native: Draft) -> None:
        try:
            for path, fixed in self.fixed.items():
                if (found := keys.get(path, fixed.assumed)) != fixed.value:
                    problem = f"expected {fixed.value!r}, found {found!r:.80}; {fixed.why}"
                    raise ConfigError(f"{keys.log.name}: {path.removeprefix(f'{OUTER}.')}: {problem}. Change it.")
                keys.drop(path, "Only this value can be converted.")
            self.respell(keys)
            read_template({**self.template, "blocks.block": self.block}, keys, native.child(ENCODER))
        except ConfigError as error:
            raise ConfigError(f"{cause_of(error)}. {text_only_advice()}.") from None

    def write(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        if limits := list(self.limits(config)):
            raise UnfitError(limits)
        vision, section = known(config.vision_encoder), native.child(ENCODER)
        write_template(self.template, vision, section, keys, vision.hidden_size)
        for name in dict.fromkeys(vision.layout):
            block = section.child("blocks").child(name)
            write_template(self.block, vision.blocks[name], block, keys, vision.hidden_size)
        for path, value in {**{path: each.value for path, each in self.fixed.items()}, **self.derived(config)}.items():
            keys.set(path, value)
        keys.set(self.edge_key, round_up(_USUAL_EDGE, token_edge(vision)))
