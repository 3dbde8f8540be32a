"""These functions walk and edit configs, and tell what a resolved one states from what it only spells out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from blockport.converters.core.draft import DEFAULT, Draft, Leaf, leaves
from blockport.converters.core.log import ConversionLog
from blockport.model.config import ModelConfig
from blockport.model.config.base import Config
from blockport.model.config.normalization import NO_NORM

C = TypeVar("C", bound=Config)

SettingPath = tuple[str, ...]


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


def sections(config: Config, path: SettingPath = ()) -> Iterator[tuple[SettingPath, Config]]:
    """Yield a config and every section inside it, each with its path."""
    yield path, config
    for name, value in vars(config).items():
        if is_section(value):
            yield from sections(value, (*path, name))
        elif type(value) is dict:
            for key in (key for key, each in value.items() if is_section(each)):
                yield from sections(value[key], (*path, name, key))


def setting_at(owner: Any, path: Iterable[str]) -> Any:
    """Return the value or the section at a path of a config, or None if there is none."""
    for key in path:
        owner = owner.get(key) if isinstance(owner, dict) else getattr(owner, key, None)
    return owner


def with_settings(config: C, changes: Mapping[SettingPath, Any]) -> C:
    """Return a copy of a config that has these values at these paths."""

    def put(owner: Any, path: SettingPath, value: Any) -> Any:
        change = {path[0]: put(setting_at(owner, path[:1]), path[1:], value) if path[1:] else value}
        return owner | change if isinstance(owner, dict) else owner.replace(**change)

    for path, value in changes.items():
        config = put(config, path, value)
    return config


def differing_values(first: Any, second: Any) -> Iterator[tuple[SettingPath, Any, Any]]:
    """Yield each path at which two configs differ, with both values. Sections of two types differ only in that."""
    return _differing(_tree(first), _tree(second), ())


def _tree(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tree(child) for key, child in value.items()}
    if value == NO_NORM:
        return None
    return {name: _tree(child) for name, child in value} if hasattr(value, "model_dump") else value


def _differing(first: Any, second: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in ["type"] if first.get("type") != second.get("type") else {**first, **second}:
            yield from _differing(first.get(key), second.get(key), (*path, key))
    elif first != second and not (type(first) is type(second) is float and math.isclose(first, second, rel_tol=1e-12)):
        yield path, first, second


def is_training_only(owner: Any, path: Iterable[str]) -> bool:
    """Tell whether a path of a config leads to, or into, a field that its class declares `TrainingOnly`."""
    for key in path:
        if is_section(owner) and key in owner.training_fields():
            return True
        owner = setting_at(owner, [key])
    return False


@cache
def _defaults(kind: type[Config], also: tuple[str, ...]) -> dict[str, Any]:
    fields = {*kind.training_fields(), *also}
    return {name: info.default for name, info in kind.model_fields.items() if name in fields}


def _reset_training(config: C, *also: str) -> C:
    def reset(section: Config) -> Config:
        defaults = _defaults(type(section), also)
        changes = {name: value for name, value in defaults.items() if getattr(section, name) is not value}
        return section.replace(**changes) if changes else section

    return transform(config, reset)


def architecture(config: C) -> C:
    """Reset the training-only fields of a resolved section, and the defaults that it has handed down to its layers."""
    return _reset_training(config, "add_linear_biases")


def with_default_training(config: ModelConfig) -> ModelConfig:
    """Give every training-only field its default, which is also its default in Fast-LLM 0.4."""
    return _reset_training(config).resolve(partial=True)


def hand_down_biases(section: Draft, switch: Leaf | None = None) -> None:
    """Make each `add_linear_biases` the origin of the biases that follow it, for a format that has no such switch."""
    if isinstance(own := section.node("add_linear_biases"), Leaf):
        switch = own if own.sources or switch is None or own.value != switch.value else switch
    if switch and not section.sources("bias.enabled") and section.get("bias.enabled") == switch.value:
        section.credit("bias.enabled", switch.sources)
    for _, child in section.sections():
        hand_down_biases(child, switch)


def training_sources(config: ModelConfig, native: Draft) -> set[str]:
    """Name the source settings that decide only training-only fields. `native` is the config with its origins."""
    training: set[str] = set()
    others: set[str] = set()
    for path, leaf in leaves(native.tree):
        if leaf.sources:
            (training if is_training_only(config, path) else others).update(leaf.sources)
    return training - others


def keyless_architecture(native: Draft, written: Draft, target: str, training: set[str]) -> Iterator[str]:
    """Yield the source settings that shape the model but became no key. The others are recorded as dropped."""
    kept = {source for _, leaf in leaves(written.tree) for source in leaf.sources}
    for path, leaf in leaves(native.tree):
        lost = [source for source in leaf.sources if source not in kept and source not in native.log.keyless]
        native.log.drop(
            training.intersection(lost), f"It matters only to training, and {target} has no key for it here."
        )
        lost = [source for source in lost if source not in training]
        if path[-1] == "num_position_embeddings":
            native.log.drop(lost, "The model has no learned positions.")
        elif leaf.value is None:
            native.log.drop(lost, DEFAULT)
        else:
            yield from lost


def omit_defaults(settings: Draft, config: ModelConfig) -> Draft:
    """Shorten a config, for people to read and edit, to what the source stated and what differs from the defaults."""
    unusual = dict(leaves(trace_native(config, settings.log.name).tree))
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
        values = {path: leaf.value for path, leaf in leaves(Draft.of(implied.model_dump(), settings.log).tree)}
        missing = {path for path, leaf in leaves(settings.tree) if values.get(path) != leaf.value}
        if missing <= dict(leaves(brief.tree)).keys():
            return settings
        keep(missing)
    return brief


def trace_native(config: ModelConfig, name: str) -> Draft:
    """Trace a stored native config, leaving out the defaults that it spells out, which would swamp a report."""
    defaults = dict(leaves(Draft.of(with_default_training(config).model_dump(), ConversionLog(name)).tree))
    trace = Draft.read(config.model_dump(), ConversionLog(name))

    def prune(section: Draft, owner: Any, path: SettingPath, in_training: bool) -> None:
        for key, node in list(section.tree.items()):
            training = in_training or (is_section(owner) and key in owner.training_fields())
            if not isinstance(node, Leaf):
                prune(section.child(key), setting_at(owner, [key]), (*path, key), training)
            elif defaults.get((*path, key)) == Leaf(node.value) if training else _is_default(owner, key, node.value):
                del section.tree[key]
                trace.log.source.pop(node.sources[0], None)

    prune(trace, config, (), in_training=False)
    return trace


def _is_default(owner: object, key: str, value: Any) -> bool:
    if not isinstance(owner, Config) or key == "type":
        return False
    return key == "enabled" or bool(type(owner).model_fields[key].default == value)
