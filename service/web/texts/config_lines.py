"""This module finds the line of a pasted config that a key or an error is about."""

import re
from contextlib import suppress

import yaml

from blockport.converters.io.documents import BaseLoader, parse_document
from blockport.errors import ConfigError

_LEADING_KEYS = re.compile(r"(?:[^\s:]+: )+")
_QUOTED_KEY = re.compile(r"found `([^`]+)`")


def key_lines(text: str) -> dict[str, int]:
    """Return the line of each key and list item by its dotted path, or nothing if the text cannot be parsed."""
    lines: dict[str, int] = {}

    def visit(node: yaml.Node | None, prefix: str) -> None:
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [(key.value, key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for name, start, value in children:
            lines[f"{prefix}{name}"] = start.start_mark.line + 1
            visit(value, prefix if name == "<<" else f"{prefix}{name}.")

    with suppress(ConfigError, yaml.YAMLError):
        parse_document(text, "the config")  # This bounds the depth and the aliases.
        visit(yaml.compose(text.replace("\t", " "), BaseLoader), "")  # JSON may be indented with tabs.
    return lines


def line_of_error(text: str, message: str) -> int | None:
    """Find the key that a message begins with or quotes. For a key that is not written, find its section."""
    lines = key_lines(text)
    if leading := _LEADING_KEYS.match(message):
        path = re.sub(r"\[(\d+)\]", r".\1", leading[0].replace(": ", "."))
        while path := path.rpartition(".")[0]:
            if path in lines:
                return lines[path]
    if quoted := _QUOTED_KEY.search(message):
        return lines.get(f"model.{quoted[1]}") or lines.get(quoted[1])
    return None
