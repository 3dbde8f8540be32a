"""A template is a native config section whose values name the keys of `config.json` that hold them.

Reading fills such a template from the keys. Writing walks the same template over a native config, and collects keys.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import DEFAULT, UNSUPPORTED, Draft, Leaf, Tree, leaves
from blockport.converters.core.log import IMPLIED, ConversionLog
from blockport.converters.core.settings import is_training_only, setting_at
from blockport.model.config.base import Config, dotted

Template = Mapping[str, Any]
"""It maps each dotted native path to a `Setting`, a `Choice`, another template, or a value that the type fixes."""


class Keys(Draft):
    """This is a section of `config.json` that remembers which keys were asked for, present or not."""

    def __init__(self, log: ConversionLog, tree: Tree | None = None) -> None:
        super().__init__(log, tree)
        self.asked: list[str] = []
        self.used: list[str] = []
        """These are the keys that were asked for to make a value, and not just to check one."""

    def node(self, path: str) -> Tree | Leaf | None:
        self.asked.append(path)
        self.used.append(path)
        return super().node(path)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Keep the keys that are read in here from becoming the origins of a value."""
        start = len(self.used)
        yield
        del self.used[start:]

    def within(self, key: str) -> "Keys":
        self.asked.append(key)
        return Keys(self.log, self.child(key).tree)

    def unasked(self) -> dict[str, Any]:
        """Return the top-level keys that nothing has looked at."""
        asked = {path.partition(".")[0] for path in self.asked}
        return {key: value for key, value in self.plain().items() if key not in asked}

    def require_known(self, section: str = "", harmless: Collection[str] = ()) -> None:
        """Refuse unknown keys in a section that the model's code takes whole, where any key may change the result."""
        known = {*self.asked, *(f"{section}.{name}".lstrip(".") for name in harmless)} - {section}
        for path, leaf in leaves(self.tree.get(section, {}), (section,)) if section else leaves(self.tree):
            if leaf.value is not None and not any(dotted(path[: end + 1]) in known for end in range(len(path))):
                raise self.refuse(
                    dotted(path),
                    "this setting is unknown, and it may change what the model computes",
                    "Remove it if you know that it does not",
                )

    def require(self, path: str, expected: Any, why: str, remedy: str = UNSUPPORTED) -> None:
        """Refuse a key unless it is absent or has this value."""
        with self.checking():
            if (found := self.get(path, expected)) != expected and (found or expected):
                raise self.refuse(path, f"expected {expected!r}, found {found!r:.80}; {why}", remedy)
            self.log.drop(self.sources(path), DEFAULT)

    def one_of(self, path: str, meanings: Mapping[str, Any], default: str) -> Any:
        if (name := self.typed(path, str, default)) not in meanings:
            raise self.refuse(path, f"expected one of {', '.join(meanings)}, found {name!r:.80}", "Choose one of these")
        return meanings[name]

    def positive(self, path: str, default: float) -> float:
        if not 0 < (value := self.typed(path, float, default)) < 2**63:
            raise self.refuse(path, f"expected a number above 0, found {value}", "Write a positive number")
        return value


def parse_keys(document: Mapping[str, Any], name: str) -> Keys:
    draft = Draft.read(document, ConversionLog(name))
    return Keys(draft.log, draft.tree)


@dataclass(frozen=True)
class Place:
    """This is a native value, with what a writer may need to know around it."""

    value: Any
    section: dict[str, Any]
    hidden_size: int


@dataclass(frozen=True)
class Setting:
    read: Callable[[Keys], Any]
    """It returns None to leave the native default."""
    write: Callable[[Place], Mapping[str, Any]]
    """It returns the nearest keys, exact or not. The writer proves them by reading them back."""


@dataclass(frozen=True)
class Choice:
    """This is a section whose template depends on its native `type`."""

    kind: Setting
    templates: Mapping[str, Template]


def key(name: str, default: Any, *, nullable: bool = False) -> Setting:
    """Describe a renamed key. `default` is what the type assumes if it is absent, which may differ from a null."""

    def read(keys: Keys) -> Any:
        if name not in keys:
            return default
        if (value := keys.get(name)) is None and not (nullable or default is None or isinstance(default, bool)):
            raise keys.refuse(name, "expected a value, found null", "Give it a value, or remove it to get the default")
        if value is None and default:
            reason = f"A null leaves it unset, where this type would assume {default} without the key."
            keys.log.keep(keys.sources(name), IMPLIED, reason)
        return False if value is None and isinstance(default, bool) else value

    return Setting(read, lambda place: {name: place.value})


def named(name: str, default: str, meanings: Mapping[str, Any]) -> Setting:
    """Describe a key whose values have other names here. Of synonyms, the default or the first is written."""
    words = {meaning: word for word, meaning in reversed(list(meanings.items()))} | {meanings[default]: default}
    return Setting(
        lambda keys: keys.one_of(name, meanings, default), lambda place: {name: words.get(place.value, default)}
    )


def read_template(template: Template, keys: Keys, into: Draft) -> None:
    for path, entry in template.items():
        if isinstance(entry, Choice):
            section = into.section(path)
            read_template({"type": entry.kind}, keys, section)
            read_template(entry.templates[section.get("type")], keys, section)
        elif isinstance(entry, Mapping):
            read_template(entry, keys, into.section(path))
        elif isinstance(entry, Setting):
            start = len(keys.used)
            value, sources = entry.read(keys), keys.sources(*keys.used[start:])
            if value is None:
                keys.log.drop(sources, DEFAULT)
            else:
                into.put(path, Leaf(value, sources))
        else:
            into.set(path, entry)


def write_template(template: Template, config: Config, native: Draft, keys: Draft, hidden_size: int) -> None:
    """Add the keys for one section of a config. `native` is that section with the origins of its values."""
    section = native.plain()
    for path, entry in template.items():
        node, steps = native.node(path), path.split(".")
        if node is None and setting_at(config, steps) is False:
            node = Leaf(False)  # A stored config leaves out some switches while they are off.
        if isinstance(entry, Choice) and isinstance(node, dict):
            chosen = entry.templates.get(native.get(f"{path}.type"), {})
            entry = {"type": entry.kind, **chosen}
        if isinstance(entry, Mapping) and isinstance(node, dict):
            write_template(entry, setting_at(config, steps), Draft(native.log, node), keys, hidden_size)
        elif isinstance(entry, Setting) and isinstance(node, Leaf):
            for name, value in entry.write(Place(node.value, section, hidden_size)).items():
                # Where one key governs several layers, the first decides, but any one that needs a bias gets it.
                kept = keys.get(name) if name in keys and value is not True else value
                if kept != value and is_training_only(config, steps):
                    continue
                keys.set(name, kept, node.reason if node.sources and kept == node.value else None, node.sources)
