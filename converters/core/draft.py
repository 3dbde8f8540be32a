"""A draft is a config under translation. Each value in it remembers which source settings it came from, and why.

Steps from one spelling to the next move, derive and drop values. However many steps run, the report can then say what
became of each setting of the source, and an error can name a key as the user wrote it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from blockport.converters.core.log import ConversionLog
from blockport.converters.core.report import ConfigChange
from blockport.converters.io.documents import AmbiguousText
from blockport.errors import ConfigError
from blockport.model.config.base import InvalidConfigError, KeyPath, dotted

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name", list: "a list"}
CORRECT_IT = "Correct this in the config, and try again"
UNSUPPORTED = "If the model was really trained this way, keep it in its present format"
DEFAULT = "It is the default."


@dataclass(frozen=True, slots=True)
class Leaf:
    """A leaf is one value, with the dotted keys of the source that it was made from."""

    value: Any
    sources: tuple[str, ...] = ()
    reason: str | None = None
    """This explains the value in the report. A value that was only renamed needs no reason."""


Tree = dict[str, "Tree | Leaf"]


def cause_of(refusal: ConfigError) -> str:
    """Return a refusal without its last sentence, which says what to do."""
    return str(refusal).rsplit(". ", 1)[0].rstrip(".")


def leaves(node: Tree | Leaf, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Leaf]]:
    if isinstance(node, Leaf):
        yield path, node
    else:
        for key, child in node.items():
            yield from leaves(child, (*path, key))


def plain(node: Tree | Leaf) -> Any:
    return node.value if isinstance(node, Leaf) else {key: plain(child) for key, child in node.items()}


def _wrap(value: Any, sources: tuple[str, ...], reason: str | None) -> Tree | Leaf:
    if isinstance(value, dict):
        return {key: _wrap(child, sources, reason) for key, child in value.items()}
    return Leaf(value, sources, reason)


def _copy(node: Tree | Leaf, reason: str | None = None) -> Tree | Leaf:
    if isinstance(node, Leaf):
        return replace(node, reason=reason) if reason else node
    return {key: _copy(child, reason) for key, child in node.items()}


def jsonable(value: Any) -> Any:
    """Convert free-form YAML to strict JSON. A value that JSON lacks, such as NaN, becomes text."""
    if isinstance(value, dict):
        return {str(key): jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(child) for child in value]
    finite = not isinstance(value, float) or abs(value) < float("inf")
    return value if value is None or (type(value) in (bool, int, float, str) and finite) else str(value)


class Draft:
    """A draft views one section. Its methods take dotted paths, but `child` takes one key, which may hold dots."""

    def __init__(self, log: ConversionLog, tree: Tree | None = None) -> None:
        self.log = log
        self.tree: Tree = {} if tree is None else tree

    @classmethod
    def read(cls, data: Mapping[str, Any], log: ConversionLog, prefix: str = "") -> "Draft":
        """Start from a source config, in which each value is its own origin."""

        def wrap(value: Any, path: str) -> Tree | Leaf:
            if isinstance(value, dict):
                return {str(key): wrap(child, f"{path}.{key}") for key, child in value.items()}
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, AmbiguousText):
                    raise ConfigError(f"{log.name}: {path}: {item.problem}.")
            log.source[path] = value
            return Leaf(value, (path,))

        return cls(log, {str(key): wrap(value, f"{prefix}{key}") for key, value in data.items()})

    @classmethod
    def of(cls, data: Mapping[str, Any], log: ConversionLog) -> "Draft":
        """Start from values that have no origin."""
        return cls(log, {key: _wrap(value, (), None) for key, value in data.items()})

    def new(self) -> "Draft":
        return Draft(self.log)

    def copy(self) -> "Draft":
        return Draft(self.log, {key: _copy(child) for key, child in self.tree.items()})

    def plain(self) -> dict[str, Any]:
        return {key: plain(child) for key, child in self.tree.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.tree))

    def __contains__(self, path: str) -> bool:
        return self.node(path) is not None

    def node(self, path: str) -> Tree | Leaf | None:
        node: Tree | Leaf | None = self.tree
        for key in path.split("."):
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def get(self, path: str, default: Any = None) -> Any:
        """Return the value at a path, or the default if it is absent or null."""
        node = self.node(path)
        value = None if node is None else plain(node)
        return default if value is None else value

    def typed(self, path: str, kind: type[T], default: T) -> T:
        value = self.get(path, default)
        if type(value) is not kind and not (kind is float and type(value) is int and abs(value) < 2**63):
            raise self.refuse(path, f"expected {_KINDS[kind]}, found {value!r:.80}", "Write a value of that kind")
        checked: T = kind(value)  # type: ignore[call-arg]
        return checked

    def count(self, path: str, default: int, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.typed(path, int, default)
        if not least <= value <= most:
            raise self.refuse(
                path, f"expected a number from {least} to {most:,}, found {value:,}", "Write a number in that range"
            )
        return value

    def sources(self, *paths: str) -> tuple[str, ...]:
        nodes = (node for path in paths if (node := self.node(path)) is not None)
        return tuple(dict.fromkeys(source for node in nodes for _, leaf in leaves(node) for source in leaf.sources))

    def child(self, key: str) -> "Draft":
        """Return the section under one key, and create it if it is absent or null."""
        node = self.tree.setdefault(key, {})
        if isinstance(node, Leaf):
            if node.value is not None:
                raise self.refuse(
                    key,
                    f"expected a section of keys, found {node.value!r:.80}",
                    "Write a section there, or remove the key",
                )
            self.log.drop(node.sources, "An empty section.")
            node = self.tree[key] = {}
        return Draft(self.log, node)

    def section(self, path: str) -> "Draft":
        draft = self
        for key in path.split("."):
            draft = draft.child(key)
        return draft

    def sections(self) -> Iterator[tuple[str, "Draft"]]:
        """Yield the children that are sections, with their keys."""
        return ((key, Draft(self.log, node)) for key, node in list(self.tree.items()) if isinstance(node, dict))

    def pop(self, path: str) -> Tree | Leaf | None:
        parent, _, key = path.rpartition(".")
        node = self.node(parent) if parent else self.tree
        return node.pop(key, None) if isinstance(node, dict) else None

    def detach(self, path: str) -> "Draft":
        section = self.section(path)
        self.pop(path)
        return section

    def put(self, path: str, node: "Draft | Tree | Leaf", reason: str | None = None) -> None:
        """Store a copy of a node at a path. A `reason` replaces those of all its values."""
        parent, _, key = path.rpartition(".")
        section = self.section(parent) if parent else self
        section.tree[key] = _copy(node.tree if isinstance(node, Draft) else node, reason)

    def merge(self, other: "Draft") -> None:
        for key, node in other.tree.items():
            if isinstance(node, dict) and isinstance(self.tree.get(key), dict):
                self.child(key).merge(other.child(key))
            else:
                self.tree[key] = _copy(node)

    def set(self, path: str, value: Any, reason: str | None = None, sources: Iterable[str] = ()) -> None:
        """Give a key a value. It descends from `sources`, and from the value that it replaces."""
        self.put(path, _wrap(value, (*sources, *self.sources(path)), reason))

    def default(self, path: str, value: Any, reason: str | None = None, sources: Iterable[str] = ()) -> None:
        if self.get(path) is None:
            self.set(path, value, reason, sources)

    def move(self, old: str, new: str, into: "Draft | None" = None, reason: str | None = None) -> None:
        into = into or self
        if old in self and (old != new or into.tree is not self.tree):
            if isinstance(into.node(new), Leaf) and (other := into.sources(new)) and into.get(new) != self.get(old):
                raise self.refuse(
                    old,
                    f"contradicts {other[0]}, which is the same setting in another spelling",
                    "Remove one of the two",
                )
            node = self.pop(old) or {}
            if isinstance(node, Leaf) and isinstance(twin := into.node(new), Leaf):
                node = replace(node, sources=(*node.sources, *twin.sources))
            into.put(new, node, reason)

    def rename(self, names: Mapping[str, str], into: "Draft | None" = None) -> None:
        for old, new in names.items():
            self.move(old, new, into)

    def drop(self, paths: str | Iterable[str], reason: str) -> None:
        for path in [paths] if isinstance(paths, str) else list(paths):
            self.log.drop(self.sources(path), reason)
            self.pop(path)

    def credit(self, path: str, sources: Iterable[str]) -> None:
        """Add to the origins of a value, if there is one at this path."""
        if isinstance(leaf := self.node(path), Leaf):
            self.put(path, replace(leaf, sources=(*leaf.sources, *sources)))

    def refuse(self, path: str, problem: str, remedy: str = CORRECT_IT) -> ConfigError:
        return ConfigError(f"{self.log.name}: {self.source_name(tuple(path.split('.')))}: {problem}. {remedy}.")

    def source_name(self, path: KeyPath) -> str:
        """Return the key at this path as the source spells it."""
        node: Tree | Leaf | None = self.tree
        for key in path:
            node = node.get(str(key)) if isinstance(node, dict) else node
        for below, leaf in leaves(node or {}):
            if leaf.sources:
                return leaf.sources[0].removesuffix(f".{dotted(below)}")
        return dotted(path)

    def restate(self, error: InvalidConfigError) -> ConfigError:
        """Reword an error about the native config that this draft became, so that it names the source's keys."""
        problems = dict.fromkeys(f"{self.source_name(path)}: {text}" for path, text in error.problems)
        return ConfigError(f"{self.log.name}: {'; '.join(problems)}. {CORRECT_IT}.")

    def changes(self) -> list[ConfigChange]:
        """List what became of each setting of the source, given that this draft is the finished target."""
        derived: dict[str, list[tuple[str, Leaf]]] = {}
        added, written = [], {}
        for path, leaf in leaves(self.tree):
            written[dotted(path)] = leaf.value
            for source in dict.fromkeys(leaf.sources):
                derived.setdefault(source, []).append((dotted(path), leaf))
            if leaf.reason and not leaf.sources:
                added.append(ConfigChange(target=dotted(path), new=jsonable(leaf.value), reason=leaf.reason))
        changes = []
        for source, value in self.log.source.items():
            old = jsonable(value)
            if source not in derived and (source, value) in written.items():
                continue
            if source not in derived and source in self.log.keyless:
                place, reason = self.log.keyless[source]
                changes.append(ConfigChange(source=source, old=old, target=place, new=old, reason=reason))
            elif source not in derived:
                reason = self.log.dropped.get(source, "The target needs no setting for this.")
                changes.append(ConfigChange(source=source, old=old, reason=reason))
            for target, leaf in derived.get(source, []):
                if (target, leaf.value) != (source, value):
                    reason = leaf.reason or ("Renamed." if leaf.value == value else "Spelled anew.")
                    new = jsonable(leaf.value)
                    changes.append(ConfigChange(source=source, old=old, target=target, new=new, reason=reason))
        return changes + added
