"""A family describes one `model_type`, with templates for its config and with the names of its tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.draft import DEFAULT, UNSUPPORTED, Draft, Leaf
from blockport.converters.core.log import IMPLIED
from blockport.converters.core.output import UnfitError
from blockport.converters.core.settings import hand_down_biases
from blockport.converters.formats.huggingface.templates import rotary
from blockport.converters.formats.huggingface.templates.encoder import Encoder
from blockport.converters.formats.huggingface.templates.keys import Keys, Template, key, read_template, write_template
from blockport.converters.formats.huggingface.templates.layouts import DEPTH, Layout
from blockport.converters.formats.huggingface.templates.tensors import Names
from blockport.model.config import BlockConfig, ModelConfig
from blockport.model.config.base import InvalidConfigError

_REFUSED = {
    "quantization_config": (None, "quantised weights cannot be converted", "Convert the unquantised model instead"),
    "per_layer_config": (None, "transformers does not apply such overrides reliably", UNSUPPORTED),
    "is_causal": (True, "only causal models can be converted", UNSUPPORTED),
    "add_cross_attention": (False, "only decoders without an encoder can be converted", UNSUPPORTED),
}
# The caches of transformers obey these in every type, even where the layers do not.
LAYER_KEYS = ("sliding_window", "layer_types", "layers_block_type", "attention_chunk_size")
_DEPTH_KEYS = (DEPTH, "n_layer")


def model(hidden_size: int, vocab_size: int, *, tied: bool = False) -> Template:
    return {
        "hidden_size": key("hidden_size", hidden_size),
        "embeddings.vocab_size": key("vocab_size", vocab_size),
        "tied_embedding_weight": key("tie_word_embeddings", tied),
    }


@dataclass(frozen=True)
class Restored:
    config: ModelConfig
    """It no longer shares the weights whose stored copies proved to differ, such as a tied head."""
    tensors: Weights
    dropped: tuple[Dropped, ...]
    as_transformers_reads: bool
    spelling: str | None = None
    """This is the label of the tensor names that were found."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    architecture: str = ""
    model: Template
    norm: Template
    """This template serves the norms of every block and of the head."""
    blocks: Mapping[str, Template]
    layout: Layout
    spellings: tuple[Names, ...]
    """Any is read. The first is written, unless the source had one with a `label`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """These are other names for keys."""
    token_ids: tuple[int | None, int | None, int | None] = (1, 2, None)
    """transformers assumes these ids for the first, last and padding token."""
    context_key: str = "max_position_embeddings"
    context_length: int | None = None
    """transformers assumes this length if the config states none."""
    written: Mapping[str, Any] = field(default_factory=dict)
    """An export gets these keys unless the source had its own."""
    code: Mapping[str, str] = field(default_factory=dict)
    """This is the `auto_map` of a type that transformers does not have."""
    doubt: str = ""
    """Every reading warns of this, if the type's own code could not be studied."""
    one_part_blocks: bool = False
    ties: bool = True
    """It is true if transformers obeys `tie_word_embeddings`. If not, a head that is not stored stays random."""
    cache_needs_attention: bool = False
    """The cache of transformers 5 takes its length from an attention layer, and raises if there is none."""
    skipped_heads: Callable[[Collection[str]], tuple[str, ...]] = lambda _: ()
    """Given the stored names, it returns the prefixes of extra prediction heads, which transformers does not build."""
    merge_copies: Callable[..., Restored] = lambda config, stored, *_: Restored(config, stored, (), True)
    """It reduces the stored copies of shared blocks to one. It also gets a test of equality, and the log."""
    screen: Callable[[ModelConfig], Iterator[str]] = lambda _: iter(())
    """It yields what rules a model out, and is asked before any of the work of fitting it."""
    limits: Callable[[ModelConfig], Iterator[str]] = lambda _: iter(())
    """It yields what the type's keys can state, but transformers will not build."""
    hard_limits: bool = False
    """If set, transformers 5 itself enforces `limits`, so `hf` passes over this type even for a model that had it."""
    caveats: Callable[[ModelConfig], Iterator[str]] = lambda _: iter(())
    encoder: Encoder | None = None
    """With one, this is the text type inside a vision-language type."""

    @property
    def model_type(self) -> str:
        return self.encoder.name if self.encoder else self.name

    def read(self, keys: Keys) -> tuple[ModelConfig, Draft]:
        """Return the resolved config, and the settings that were stated."""
        if self.doubt:
            keys.log.warn(self.doubt)
        self.respell(keys)
        for name, requirement in _REFUSED.items():
            keys.require(name, *requirement)
        if "is_causal" in keys and keys.get("is_causal") is None:
            raise keys.refuse(
                "is_causal",
                "expected true, found null, with which transformers lets tokens look ahead",
                "Set it to true if the model is causal",
            )
        native = Draft.of({"add_linear_biases": False}, keys.log)
        read_template({**self.model, "head.normalization": self.norm}, keys, native)
        self.read_blocks(keys, native)
        if self.encoder:
            self.encoder.read(keys, native)
        if "rope_scaling.rope_type" in keys.asked:
            rotary.require_all_read(keys)
        if keys.unasked().get("sliding_window"):
            keys.log.note(f"No layer of this {self.name} uses `sliding_window`, though a cache in transformers may.")
        ignored = {name: value for name, value in keys.unasked().items() if name in LAYER_KEYS}
        keys.log.drop(keys.sources(*ignored), f"The layers of {self.name} ignore it.")
        keys.asked += LAYER_KEYS
        try:
            return ModelConfig.parse(native.plain()).resolve(), native
        except InvalidConfigError as error:
            raise native.restate(error) from None

    def respell(self, keys: Keys) -> None:
        """Move the settings that have several spellings to the keys that the templates name."""
        for alias, name in self.aliases.items():
            keys.move(alias, name)
        rotary.respell(keys)

    def read_blocks(self, keys: Keys, native: Draft) -> None:
        start = len(keys.used)
        layers = self.layout.read(keys)
        used = list(dict.fromkeys(keys.used[start:]))
        depth = keys.sources(*(name for name in used if name in _DEPTH_KEYS))
        choices = [name for name in used if name not in _DEPTH_KEYS]
        for name in dict.fromkeys(layers):
            read_template({"normalization": self.norm, **self.blocks[name]}, keys, native.child("blocks").child(name))
        period = next((size for size in range(1, len(layers)) if layers[size:] == layers[:-size]), len(layers))
        native.put("block_pattern", Leaf(layers[:period], keys.sources(*choices) if period > 1 else ()))
        lists = [name for name in choices if isinstance(keys.get(name), list | str)]
        native.put("num_blocks", Leaf(len(layers), depth or keys.sources(*lists)))
        for _, block in native.child("blocks").sections():
            block.credit("mixer.type", keys.sources(*(name for name in lists if keys.get(name))))
        for name in choices if period == 1 else ():
            if keys.get(name) is False or keys.get(name) in (None, []):
                keys.log.drop(keys.sources(name), DEFAULT)
            else:
                keys.log.keep(keys.sources(name), IMPLIED, "It makes all layers alike, so one block describes them.")

    def write(self, config: ModelConfig, native: Draft) -> Draft:
        """Return the keys that come nearest to a config. `native` is that config with the origins of its values."""
        keys = native.new()
        hand_down_biases(native)
        self.write_blocks(config, native, keys)
        write_template({**self.model, "head.normalization": self.norm}, config, native, keys, config.hidden_size)
        if self.encoder:
            self.encoder.write(config, native, keys)
        return keys

    def kinds_of(self, config: ModelConfig) -> dict[str, str]:
        """Find the family's block that comes nearest to each of the config's."""
        kinds = {name: self._kind_of(name, config.blocks[name]) for name in dict.fromkeys(config.layout)}
        if obstacles := list(self.screen(config)):
            raise ScreenedError(obstacles)
        return kinds

    def write_blocks(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        kinds = self.kinds_of(config)
        for name, value in self.layout.write([kinds[name] for name in config.layout]).items():
            keys.set(name, value, None, native.sources("num_blocks" if name in _DEPTH_KEYS else "block_pattern"))
        for name, kind in kinds.items():
            template = {"normalization": self.norm, **self.blocks[kind]}
            write_template(template, config.blocks[name], native.child("blocks").child(name), keys, config.hidden_size)

    def finish_tensors(self, keys: Keys, config: ModelConfig, tensors: Weights) -> Weights:
        """Make any change to the tensors that a table cannot, for a type that is only read."""
        return tensors

    def _kind_of(self, name: str, block: BlockConfig) -> str:
        kinds = list(self.blocks)
        for part in ("mixer", "mlp"):
            found = getattr(section := getattr(block, part), "type", "none")
            if section and section.built_in.get(found, type(section)) is not type(section):
                found = f"your own {found}"
            offered = {kind: self.blocks[kind].get(part, {}).get("type", "none") for kind in kinds}
            if not (kinds := [kind for kind in kinds if offered[kind] == found]):
                raise NoSuchBlockError(f"blocks.{name}.{part}", found, self.name, dict.fromkeys(offered.values()))
        windowed = getattr(block.mixer, "window_size", None) is not None
        return min(kinds, key=lambda kind: ("window_size" in self.blocks[kind].get("mixer", {})) != windowed)


class ScreenedError(UnfitError):
    """The family's screen ruled the model out, so its other differences are unknown."""


class NoSuchBlockError(UnfitError):
    """The family has no block with this kind of mixer or MLP."""

    def __init__(self, setting: str, found: str, family: str, offered: Collection[str]) -> None:
        super().__init__([f"{setting}.type is {found}, where {family} has {' or '.join(offered)}"])
        self.of_mixer, self.choices = not setting.endswith(".mlp"), len(offered)
