"""This module turns the options of an edit into the config of the new model. It touches no tensor."""

from dataclasses import dataclass, field

from blockport.converters.core.option_names import option
from blockport.converters.core.settings import architecture
from blockport.converters.formats import native
from blockport.converters.operations.editing import from_attention
from blockport.converters.operations.editing.options import EditOptions
from blockport.errors import UsageError
from blockport.model.config import AttentionConfig, BlockConfig, MixerConfig, ModelConfig, StochasticMixerConfig
from blockport.model.config.base import InvalidConfigError
from blockport.model.config.model import BlockUse


@dataclass(frozen=True)
class Blueprint:
    """A blueprint is the new model's config, and says which block of the source each of its blocks descends from."""

    config: ModelConfig
    parents: list[BlockUse | None]
    """This has one entry for each of `config.uses()`."""
    selected: dict[int, str] = field(default_factory=dict)
    """This names the mixer that is kept of a stochastic block, by the block's number in the source."""

    def pairs(self) -> list[tuple[BlockUse, BlockUse | None]]:
        return list(zip(self.config.uses(), self.parents, strict=True))


def is_untouched(use: BlockUse, parent: BlockUse | None) -> bool:
    """Tell whether the edit asks nothing of a block. The name of a shared block stands for its weights."""
    if parent is None or architecture(use.config) != architecture(parent.config):
        return False
    inner = use.config.input_block
    return use.name == parent.name or not (use.config.share_weights or (inner and inner.share_weights))


def make_blueprint(source: ModelConfig, options: EditOptions, config_name: str) -> Blueprint:
    _check_request(source, options)
    kept = [use for use in source.uses() if use.index not in options.drop_blocks]
    depth = len(source.layout) - len(options.drop_blocks)
    if options.config is not None:
        return _from_config(source, native.parse_config(options.config, config_name), kept[:depth], kept[depth:])

    selected = {use.index: _find_choice(use, options.select[use.index]) for use in kept if use.index in options.select}
    blocks: dict[str, BlockConfig] = {}
    names: dict[tuple[str, str | None], str] = {}
    order = []
    for use in kept:
        change = options.replace.get(use.index) or selected.get(use.index)
        key = use.name, change and f"{use.index in selected}:{change}"
        if key not in names:
            names[key] = use.name if change is None else _free_name(change, {*source.blocks, *blocks})
            blocks[names[key]] = use.config if change is None else _changed(source, use, change, use.index in selected)
        order.append(names[key])
    config = source.replace(
        embeddings=source.embeddings.replace(vocab_size=options.vocab_size or source.embeddings.vocab_size),
        blocks=blocks or source.blocks,
        block_pattern=_shortest_pattern(order[:depth]) or source.block_pattern,
        num_blocks=depth,
        prediction_blocks=order[depth:],
    )
    try:
        return Blueprint(config.resolve(), [*kept], selected)
    except InvalidConfigError as error:
        raise UsageError(
            f"The default sizes of a new mixer do not suit this model: {error}. State them in a {option('config')}."
        ) from None


def _check_request(source: ModelConfig, options: EditOptions) -> None:
    edits = ("drop_blocks", "replace", "select", "vocab_size", "config")
    if not (asked := [name for name in edits if getattr(options, name) not in (None, [], {})]):
        raise UsageError(f"No edit was asked for. Give one of {', '.join(map(option, edits))}, or use `convert`.")
    if "config" in asked and (others := [name for name in asked if name not in ("config", "drop_blocks")]):
        raise UsageError(
            f"{option('config')} states the whole model, so {option(others[0])} cannot go with it. "
            "Make that change in the config."
        )
    named: dict[int, str] = {}
    for name in edits[:3]:
        count = len(source.layout) if name == "drop_blocks" else len(source.uses())
        for block in getattr(options, name):
            if block >= count:
                raise UsageError(
                    f"{option(name)} names block {block}, but the model has {count} blocks, counted from 0. "
                    f"Name one from 0 to {count - 1}."
                )
            if named.setdefault(block, name) != name:
                raise UsageError(f"{option(named[block])} and {option(name)} both name block {block}. Choose one.")
    if options.drop_blocks and len(options.drop_blocks) == len(source.layout):
        raise UsageError(f"{option('drop_blocks')} names every block. Keep at least one.")


def _from_config(source: ModelConfig, config: ModelConfig, decoder: list[BlockUse], heads: list[BlockUse]) -> Blueprint:
    """Match the blocks by position. Those beyond the source's last have no parent."""
    if config.hidden_size != source.hidden_size:
        raise UsageError(
            f"The config has a hidden_size of {config.hidden_size} and the source one of {source.hidden_size}, "
            "so the source's weights would not fit. Keep the size, or start a new model with `blockport init`."
        )
    if source.vision_encoder and not config.vision_encoder:
        raise UsageError(
            "The source has a vision encoder and the config has none. Copy `vision_encoder` into the config, "
            f"or edit the language model alone, with {option('text_only')}."
        )
    groups = (decoder, len(config.layout)), (heads, len(config.prediction_blocks))
    return Blueprint(config, [uses[at] if at < len(uses) else None for uses, count in groups for at in range(count)])


def _find_choice(use: BlockUse, wanted: str) -> str:
    """Return the name of the block's mixer that has this name, or else is the only one of this type."""
    mixer = use.config.mixer
    if not isinstance(mixer, StochasticMixerConfig):
        raise UsageError(
            f"{option('select')} names block {use.index}, which has no stochastic mixer to select from. "
            f"Leave that block out, or give it another mixer with {option('replace')}."
        )
    of_type = [name for name, each in mixer.mixers.items() if type_of(each) == wanted]
    if wanted not in mixer.mixers and len(of_type) != 1:
        raise UsageError(f"Block {use.index} has no mixer named {wanted!r}. Select one of {', '.join(mixer.mixers)}.")
    return wanted if wanted in mixer.mixers else of_type[0]


def _changed(source: ModelConfig, use: BlockUse, change: str, selecting: bool) -> BlockConfig:
    mixer = use.config.mixer
    if selecting and isinstance(mixer, StochasticMixerConfig):
        chosen = mixer.mixers[change]
        return use.config.replace(mixer=chosen.replace(lr_scale=chosen.lr_scale * mixer.lr_scale))
    return use.config.replace(mixer=_new_mixer(source, use, change))


def _new_mixer(source: ModelConfig, use: BlockUse, kind: str) -> MixerConfig:
    """Size the mixer after the attention that it replaces, or else after the model's other mixers of its type."""
    kinds = [name for name, each in MixerConfig.variants.items() if "mixers" not in each.model_fields]
    if kind not in kinds:
        raise UsageError(f"{kind!r} is not a mixer that {option('replace')} makes. Choose one of {', '.join(kinds)}.")
    if type_of(use.config.mixer) == kind:
        raise UsageError(f"The mixer of block {use.index} is {kind} already. Leave it out of {option('replace')}.")
    twins = [each for other in (use, *source.uses()) for each in leaves(other.config).values() if type_of(each) == kind]
    attention = next((each for each in leaves(use.config).values() if isinstance(each, AttentionConfig)), None)
    if attention and (sized := from_attention.sized_like(attention, kind)):
        return next((twin for twin in twins if from_attention.fits(attention, twin)), sized)
    if twins:
        return twins[0]
    try:
        mixer = MixerConfig.variants[kind].parse({})
    except InvalidConfigError as error:
        raise UsageError(f"A {kind} mixer needs settings: {error}. State them in a {option('config')}.") from None
    assert isinstance(mixer, MixerConfig)
    return mixer


def leaves(block: BlockConfig) -> dict[str, MixerConfig]:
    """List a block's mixers by the prefix of their tensors, with those that run at inference first."""
    mixer = block.mixer
    main = f"mixers.{mixer.main_mixer_name}." if isinstance(mixer, StochasticMixerConfig) else ""
    return dict(sorted(mixer.leaves().items(), key=lambda item: not item[0].startswith(main))) if mixer else {}


def type_of(mixer: MixerConfig | None) -> str | None:
    return getattr(mixer, "type", None)


def _free_name(name: str, taken: set[str]) -> str:
    return next(each for each in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if each not in taken)


def _shortest_pattern(layout: list[str]) -> list[str]:
    """Return the shortest start of the layout that, repeated and cut, gives all of it."""
    return next((layout[:size] for size in range(1, len(layout)) if layout[size:] == layout[:-size]), layout)
