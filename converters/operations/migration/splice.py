"""Rewriting one section of a YAML file while every other byte stays, and the section's comments follow their keys."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from blockport.converters.io.documents import BaseLoader, dump_yaml, parse_document
from blockport.errors import ConfigError


@dataclass(frozen=True)
class _Entry:
    """A key and its value, by the lines that they span."""

    path: str
    line: int
    column: int
    last_line: int


def _entries(text: str) -> Iterator[_Entry]:
    """The entries of block mappings, innermost first."""
    open_keys: list[list[Any]] = []
    last_line = 0
    for event in yaml.parse(text, BaseLoader):
        assert event.start_mark is not None
        assert event.end_mark is not None
        top = open_keys[-1] if open_keys else None
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent) or event.end_mark.index > event.start_mark.index:
            last_line = max(last_line, event.end_mark.line - (event.end_mark.column == 0))
        if isinstance(event, yaml.CollectionStartEvent):
            is_block_mapping = isinstance(event, yaml.MappingStartEvent) and not event.flow_style
            open_keys.append([is_block_mapping and (top is None or top[0]), None])
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            open_keys.pop()
        elif not isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            continue
        if not open_keys or not open_keys[-1][0]:
            continue
        if (key := open_keys[-1][1]) is None:
            open_keys[-1][1] = event
        else:
            path = ".".join(str(getattr(level[1], "value", "")) for level in open_keys)
            yield _Entry(path, key.start_mark.line, key.start_mark.column, last_line)
            open_keys[-1][1] = None


def _comments(text: str) -> dict[int, str]:
    """By line. A comment is whatever starts with a # outside every token."""
    covered = {}
    for token in yaml.scan(text, BaseLoader):
        if token.end_mark.index > token.start_mark.index:
            covered.update(dict.fromkeys(range(token.start_mark.line, token.end_mark.line), len(text)))
            covered[token.end_mark.line] = token.end_mark.column
    rests = {number: line[covered.get(number, 0) :].strip() for number, line in enumerate(text.split("\n"))}
    return {number: rest for number, rest in rests.items() if rest.startswith("#")}


def _heirs_of(path: str, heirs: Mapping[str, Sequence[str]]) -> Sequence[str]:
    """A section's comment goes to the section that its first key went to."""
    inner = (new for old, found in heirs.items() if old.startswith(f"{path}.") for new in found)
    return heirs.get(path) or [new.rpartition(".")[0] for new in inner]


def _with_comments(new: str, old: str, lines: range, heirs: Mapping[str, Sequence[str]]) -> str:
    """Put each comment on these lines of `old` above the key of `new` that took over from the key it was about."""
    sources = sorted(_entries(old), key=lambda entry: (entry.line, -entry.column))
    targets = {entry.path: entry for entry in _entries(new)}
    above: dict[int, list[str]] = {}
    for number, comment in _comments(old).items():
        if number in lines:
            on_line = [entry for entry in sources if entry.line == number or entry.line < number == entry.last_line]
            subjects = on_line[-1:] or [entry for entry in sources if entry.line > number][:1]
            paths = [path for subject in subjects for path in (subject.path, *_heirs_of(subject.path, heirs))]
            target = next((targets[path] for path in paths if path in targets), None)
            line, column = (target.line, target.column) if target else (0, 0)
            above.setdefault(line, []).append(" " * column + comment)
    return "\n".join(part for number, line in enumerate(new.split("\n")) for part in (*above.get(number, ()), line))


def rewrite(old: str, document: dict[str, Any], key: str | None, heirs: Mapping[str, Sequence[str]]) -> str:
    """Text for `document`, which is `old` with another section under `key`, or another document if `key` is None.

    `heirs` gives the new paths of old ones.
    """
    section = next((entry for entry in _entries(old) if entry.path == key), None) if key else None
    if section is not None and key is not None:
        lines = _inline_aliases(old, section).split("\n")
        span = range(section.line, section.last_line + 1)
        new = textwrap.indent(_with_comments(dump_yaml({key: document[key]}), old, span, heirs), " " * section.column)
        text = "\n".join([*lines[: span.start], new.rstrip("\n"), *lines[span.stop :]])
        try:
            if repr(parse_document(text, key)) == repr(document):
                return text
        except ConfigError:
            pass
    # Flow style, or a section that only a merge key brings in: the values and their order are kept, the layout is not.
    return _with_comments(dump_yaml(document), old, range(old.count("\n") + 1), heirs)


def _inline_aliases(text: str, section: _Entry) -> str:
    """An anchor inside the section is about to vanish, so each later use of it becomes the value itself."""
    events = list(yaml.parse(text, BaseLoader))
    inside = range(section.line, section.last_line + 1)
    lost = {
        event.anchor
        for event in events
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        and event.start_mark
        and event.start_mark.line in inside
    }
    uses = [
        event
        for event in events
        if isinstance(event, yaml.AliasEvent)
        and event.anchor in lost
        and event.start_mark
        and event.start_mark.line >= inside.stop
    ]
    if not uses:
        return text
    probe = "".join(
        f"{' ' * section.column}blockport alias {number}: *{use.anchor}\n" for number, use in enumerate(uses)
    )
    lines = text.split("\n")
    values = parse_document("\n".join(lines[: inside.stop]) + "\n" + probe, section.path)
    for number, use in reversed(list(enumerate(uses))):
        assert use.start_mark is not None
        assert use.end_mark is not None
        value = dump_yaml([values[f"blockport alias {number}"]], default_flow_style=True, width=1 << 30).strip()[1:-1]
        line = lines[use.start_mark.line]
        lines[use.start_mark.line] = line[: use.start_mark.column] + value + line[use.end_mark.column :]
    return "\n".join(lines)
