"""This module edits a YAML file so that unchanged lines keep their bytes and comments follow their keys."""

# The round-trip mode of ruamel.yaml 0.19 cannot do this. It changed untouched lines in 3 of Fast-LLM's 21 example
# configs, it respells `True` and `{ a: 1 }`, and it ties a comment to the key above it, so moving a key moves the
# wrong comment.

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from blockport.converters.io.documents import BaseLoader, dump_yaml, parse_document
from blockport.errors import ConfigError

Moves = Mapping[str, Sequence[str]]
"""This maps the dotted path of an old key to the paths of the keys that replace it."""


def rewrite(text: str, document: dict[str, Any], moves: Moves, *, replace: Collection[str] = ()) -> str:
    """Edit `text` until it reads as `document`. A new key goes to the end of its section.

    A changed section is edited key by key, unless its path is in `replace`: then it is written afresh, in the order
    of `document`. The empty path stands for the whole file.
    """
    editor = _Editor(text, replace)
    with suppress(ConfigError, yaml.YAMLError):
        if editor.edit("", parse_document(text, "the config"), document):
            edited = editor.result(moves)
            if _exact(parse_document(edited, "the config")) == _exact(document):
                return edited
    # Flow style and merge keys can defeat an edit by lines. The values and comments are then kept, but not the layout.
    return _move_comments(text, dump_yaml(document), dict.fromkeys(editor.comments, ""), moves)


@dataclass(frozen=True)
class _Entry:
    """An entry is a key of a block mapping, with the lines that it and its value span."""

    path: str
    line: int
    column: int
    last_line: int


class _Editor:
    """The editor collects the lines to remove and to add, by their numbers in the old text."""

    def __init__(self, text: str, replace: Collection[str]) -> None:
        self.text, self.lines, self.replace = text, text.split("\n"), replace
        self.entries = {entry.path: entry for entry in _entries(text)}
        self.comments = _comments(text)
        self.removed: dict[int, str] = {}
        """Each removed line has the path of the key that takes its comment if no other key does."""
        self.added_after: dict[int, list[str]] = defaultdict(list)
        self.changed_sections: set[int] = set()

    def edit(self, section: str, old: Any, new: Any) -> bool:
        """Edit a section key by key, or do nothing and return False if that is impossible."""
        if section in self.replace or not (isinstance(old, dict) and isinstance(new, dict) and new):
            return False
        entries = {key: entry for key in old if (entry := self.entries.get(f"{section}.{key}".removeprefix(".")))}
        changed = [key for key in old if key not in new or _exact(old[key]) != _exact(new[key])]
        if not entries or any(key not in entries for key in changed):
            return False
        for key in changed:
            entry = entries[key]
            if key not in new:
                first = entry.line
                while self.comments.get(first - 1) == self.lines[first - 1].strip():
                    first -= 1
                self.removed |= dict.fromkeys(range(first, entry.last_line + 1), section)
            elif self.edit(entry.path, old[key], new[key]):
                self.changed_sections.add(entry.line)
            else:
                self.removed |= dict.fromkeys(range(entry.line, entry.last_line + 1), entry.path)
                self._add_after(entry, {key: new[key]})
        if added := {key: value for key, value in new.items() if key not in old}:
            self._add_after(max(entries.values(), key=lambda entry: entry.line), added)
        return True

    def _add_after(self, entry: _Entry, values: dict[str, Any]) -> None:
        self.added_after[entry.last_line].append(textwrap.indent(dump_yaml(values), " " * entry.column).rstrip("\n"))

    def result(self, moves: Moves) -> str:
        lines = []
        for number, line in enumerate(self._inline_aliases()):
            if number not in self.removed:
                lines.append(line)
            lines += self.added_after[number]
        return _move_comments(self.text, "\n".join(lines), self.removed, moves)

    def _inline_aliases(self) -> list[str]:
        """Return the old lines, with each alias of a removed or changed anchor replaced by its old value."""
        stale: dict[str | None, bool] = {}
        uses: list[Any] = []
        for event in _events(self.text):
            line = event.start_mark.line
            if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
                stale[event.anchor] = line in self.removed or line in self.changed_sections
            elif isinstance(event, yaml.AliasEvent) and stale[event.anchor] and line not in self.removed:
                uses.append(event)
        lines = self.lines.copy()
        if not uses:
            return lines
        # The parser looks up the values for us, under one more key at the end of the old document.
        last = list(self.entries.values())[-1]
        probe = f"{' ' * last.column}blockport aliases: [{', '.join(f'*{use.anchor}' for use in uses)}]"
        values = parse_document("\n".join([*lines[: last.last_line + 1], probe]), "the config")["blockport aliases"]
        for use, value in zip(reversed(uses), reversed(values), strict=True):
            spelled = dump_yaml([value], default_flow_style=True, width=1 << 30).strip()[1:-1]
            line = lines[use.start_mark.line]
            lines[use.start_mark.line] = line[: use.start_mark.column] + spelled + line[use.end_mark.column :]
        return lines


def _exact(value: object) -> object:
    """Return a form of the value in which 1, 1.0 and True differ, NaN equals itself, and key order does not count."""
    if isinstance(value, dict):
        return {key: _exact(child) for key, child in value.items()}
    return [_exact(child) for child in value] if isinstance(value, list) else repr(value)


def _events(text: str) -> Iterator[Any]:
    """Yield the parser's events. They all have positions, although PyYAML's types call those optional."""
    yield from yaml.parse(text, BaseLoader)


def _entries(text: str) -> Iterator[_Entry]:
    """Yield each entry when its value ends. Entries inside a list or a flow mapping are left out."""
    levels: list[list[Any]] = []  # Each open collection has a flag for whether its entries count, and its current key.
    last_line = 0
    for event in _events(text):
        is_leaf = isinstance(event, yaml.ScalarEvent | yaml.AliasEvent)
        if is_leaf or event.end_mark.index > event.start_mark.index:
            last_line = max(last_line, event.end_mark.line - (event.end_mark.column == 0))
        if isinstance(event, yaml.CollectionStartEvent):
            is_block_mapping = isinstance(event, yaml.MappingStartEvent) and not event.flow_style
            levels.append([is_block_mapping and (not levels or levels[-1][0]), None])
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            levels.pop()
        elif not is_leaf:
            continue
        if not levels or not levels[-1][0]:
            continue
        if (key := levels[-1][1]) is None:
            levels[-1][1] = event
        else:
            path = ".".join(str(getattr(level[1], "value", "")) for level in levels)
            yield _Entry(path, key.start_mark.line, key.start_mark.column, last_line)
            levels[-1][1] = None


def _comments(text: str) -> dict[int, str]:
    """Return the comments by line number. A comment is whatever starts with a # outside every token."""
    covered = {}
    for token in yaml.scan(text, BaseLoader):
        if token.end_mark.index > token.start_mark.index:
            covered.update(dict.fromkeys(range(token.start_mark.line, token.end_mark.line), len(text)))
            covered[token.end_mark.line] = token.end_mark.column
    rests = {number: line[covered.get(number, 0) :].strip() for number, line in enumerate(text.split("\n"))}
    return {number: rest for number, rest in rests.items() if rest.startswith("#")}


def _new_paths(path: str, moves: Moves) -> Sequence[str]:
    """Return where a key went. A section counts as having gone to the sections that its keys went to."""
    inner = (new for old, found in moves.items() if old.startswith(f"{path}.") for new in found)
    return moves.get(path) or [new.rpartition(".")[0] for new in inner]


def _move_comments(old: str, new: str, removed: Mapping[int, str], moves: Moves) -> str:
    """Put each comment from a removed line of `old` above the key of `new` that replaces the key it was about."""
    sources = sorted(_entries(old), key=lambda entry: (entry.line, -entry.column))
    targets = {entry.path: entry for entry in _entries(new)}
    above: dict[int, list[str]] = defaultdict(list)
    for number, comment in _comments(old).items():
        if number in removed:
            on_line = [entry for entry in sources if entry.line == number or entry.line < number == entry.last_line]
            subjects = on_line[-1:] or [entry for entry in sources if entry.line > number][:1]
            paths = [path for subject in subjects for path in (subject.path, *_new_paths(subject.path, moves))]
            target = next((targets[path] for path in (*paths, removed[number]) if path in targets), None)
            line, column = (target.line, target.column) if target else (0, 0)
            above[line].append(" " * column + comment)
    return "\n".join(part for number, line in enumerate(new.split("\n")) for part in (*above[number], line))
