"""This module holds the state that the rules for a training config share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockport.converters.core.draft import Draft, Leaf, Tree
from blockport.converters.core.log import ConversionLog
from blockport.converters.io.source import LocalSource
from blockport.errors import ConfigError

NO_SUCH_SETTING = "0.4 has no such setting."


@dataclass(frozen=True)
class LocalFiles:
    """This finds the files that a config names. Without `roots` it finds none, which is how the service uses it."""

    roots: tuple[Path, ...] = ()
    """A relative path is tried in each of these folders."""
    found: list[Path] = field(default_factory=list)
    """This collects every file and folder that was found, since the output must not replace one."""

    def find(self, path: object) -> LocalSource | None:
        candidates = (root / path for root in self.roots if isinstance(path, str) and path)
        # Unlike Path.exists, this gives False for a name that is too long or that we may not look at.
        if (first := next(filter(os.path.exists, candidates), None)) is None:
            return None
        self.found.append(first)
        return LocalSource(first)


@dataclass
class TrainingConfig:
    settings: Draft
    files: LocalFiles
    is_old: bool
    """This says whether it was written for a version before 0.4."""
    has_mamba: bool = False
    to_do: dict[str, str] = field(default_factory=dict)
    """Each key that is left to the user has a text that says what to do."""

    @property
    def log(self) -> ConversionLog:
        return self.settings.log

    @contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """Undo a rule that meets a value which it cannot read, such as a template's placeholder, and list `key`."""
        before = self.settings.copy().tree
        try:
            yield
        except ConfigError as error:
            self.settings.tree = before
            self.to_do[key] = str(error).removeprefix(f"{self.log.name}: ")


def draft_of(document: Mapping[str, Any], name: str) -> Draft:
    """Start a draft that, unlike `Draft.read`, takes any value, since most of a training config only passes through."""
    log = ConversionLog(name)

    def wrap(value: Any, path: str) -> Tree | Leaf:
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: wrap(child, f"{path}.{key}") for key, child in value.items()}
        log.source[path] = value
        return Leaf(value, (path,))

    return Draft(log, {key: wrap(value, key) for key, value in document.items() if isinstance(key, str)})


def drop_if_empty(settings: Draft, path: str) -> None:
    if not settings.get(path):
        settings.drop(path, "An empty section.")
