"""Telling what a resolved config states from what it only spells out."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from blockport.converters.core.draft import DEFAULT, Draft, Leaf, Ledger, leaves
from blockport.model.config import ModelConfig
from blockport.model.config.base import Config

C = TypeVar("C", bound=Config)

TRAINING_FIELDS = frozenset(
    {
        "initialization",
        "init_std",
        "lr_scale",
        "weight_decay",
        "dropout",
        "auxiliary_loss_coefficient",
        "z_loss_coefficient",
        "jitter_eps",
        "prediction_loss_coefficient",
        "sampling_weights",
        "chunk_size",
        "full_precision_residual",
    }
)
"""Fields that do not change what a float32 model computes in evaluation."""


def transform(config: C, change: Callable[[Any], Any]) -> C:
    """Apply a function to every section of a config, from the inside out. Only what changes is copied."""
    children: dict[str, Any] = {}
    for name, value in vars(config).items():
        if type(value) is dict:
            children[name] = {key: transform(each, change) if is_section(each) else each for key, each in value.items()}
        elif is_section(value) and (changed := transform(value, change)) is not value:
            children[name] = changed
    result: C = change(config.replace(**children) if children else config)
    return result


def is_section(value: object) -> bool:
    """`isinstance` goes through pydantic's metaclass, which takes several times as long."""
    return Config in type(value).__mro__


@cache
def _defaults(kind: type[Config], fields: frozenset[str]) -> dict[str, Any]:
    return {name: info.default for name, info in kind.model_fields.items() if name in fields}


def _reset(config: C, fields: frozenset[str]) -> C:
    def reset(section: Config) -> Config:
        changes = {
            name: value
            for name, value in _defaults(type(section), fields).items()
            if getattr(section, name) is not value
        }
        return section.replace(**changes) if changes else section

    return transform(config, reset)


def architecture(config: C) -> C:
    """A resolved section without what matters only to training, and without the defaults that it has handed down."""
    return _reset(config, TRAINING_FIELDS | {"add_linear_biases"})


def with_default_training(config: ModelConfig) -> ModelConfig:
    """The same architecture with the default for every training option. These are Fast-LLM 0.4's defaults too."""
    return _reset(config, TRAINING_FIELDS).resolve(partial=True)


def hand_down_biases(section: Draft, switch: Leaf | None = None) -> None:
    """Make each `add_linear_biases` the origin of the biases that follow it, for a format that has no such switch."""
    if isinstance(own := section.node("add_linear_biases"), Leaf):
        switch = own if own.sources or switch is None or own.value != switch.value else switch
    if switch and not section.sources("bias.enabled") and section.get("bias.enabled") == switch.value:
        section.credit("bias.enabled", switch.sources)
    for _, child in section.sections():
        hand_down_biases(child, switch)


def keyless_architecture(native: Draft, written: Draft, target: str) -> Iterator[str]:
    """Yield the source settings that shape the model but became no key. The others are recorded as dropped."""
    kept = {source for _, leaf in leaves(written.tree) for source in leaf.sources}
    for path, leaf in leaves(native.tree):
        lost = [source for source in leaf.sources if source not in kept and source not in native.ledger.keyless]
        if TRAINING_FIELDS.intersection(path):
            native.ledger.drop(lost, f"It matters only to training, and {target} has no key for it here.")
        elif path[-1] == "num_position_embeddings":
            native.ledger.drop(lost, "The model has no learned positions.")
        elif leaf.value is None:
            native.ledger.drop(lost, DEFAULT)
        else:
            yield from lost


def omit_defaults(settings: Draft, config: ModelConfig) -> Draft:
    """For a config that people will read and edit: what the source stated, and what differs from the defaults."""
    unusual = dict(leaves(trace_native(config, settings.ledger.name).tree))
    brief = settings.new()

    def keep(wanted: set[tuple[str, ...]]) -> None:
        for path, _ in leaves(settings.tree):
            if path in wanted:
                # A scheme is kept whole or not at all, because its defaults are not those of the one that it replaces.
                whole = path[: path.index("initialization") + 1] if "initialization" in path else path
                source, target = settings, brief
                for key in whole[:-1]:
                    source, target = source.child(key), target.child(key)
                target.tree[whole[-1]] = source.tree[whole[-1]]

    keep({path for path, leaf in leaves(settings.tree) if leaf.sources})
    keep({path for path in unusual if path[-1] != "add_linear_biases"})
    # Stating one value changes what others default to, so this goes on until the brief config means the whole one.
    while (implied := ModelConfig.parse(brief.plain(), partial=True).resolve(partial=True)) != config:
        values = {path: leaf.value for path, leaf in leaves(Draft.of(implied.model_dump(), settings.ledger).tree)}
        missing = {path for path, leaf in leaves(settings.tree) if values.get(path) != leaf.value}
        if missing <= dict(leaves(brief.tree)).keys():
            return settings
        keep(missing)
    return brief


def trace_native(config: ModelConfig, name: str) -> Draft:
    """Trace a stored native config, leaving out the defaults that it spells out, which would swamp a report."""
    defaults = dict(leaves(Draft.of(with_default_training(config).model_dump(), Ledger(name)).tree))
    trace = Draft.read(config.model_dump(), Ledger(name))

    def prune(section: Draft, owner: Any, path: tuple[str, ...]) -> None:
        for key, node in list(section.tree.items()):
            if not isinstance(node, Leaf):
                prune(section.child(key), owner[key] if isinstance(owner, dict) else getattr(owner, key), (*path, key))
            elif _is_default(owner, (*path, key), node.value, defaults):
                del section.tree[key]
                trace.ledger.source.pop(node.sources[0], None)

    prune(trace, config, ())
    return trace


def _is_default(owner: object, path: tuple[str, ...], value: Any, usual: dict[tuple[str, ...], Leaf]) -> bool:
    if TRAINING_FIELDS.intersection(path):
        return path in usual and usual[path].value == value
    if not isinstance(owner, Config) or path[-1] == "type":
        return False
    return path[-1] == "enabled" or bool(type(owner).model_fields[path[-1]].default == value)
