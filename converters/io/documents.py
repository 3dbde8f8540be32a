"""This module reads YAML and JSON as people save them: in any Unicode encoding, with anchors, or with `1e-5`."""

# ruamel.yaml 0.19 refuses duplicate keys by itself, but it takes 27 ms for a metadata file of 10 kB where this module
# takes 4 ms. The limits on aliases and depth would still need the scan in `_check_yaml`, which finds duplicates too.

import json
import re
from collections.abc import Hashable
from functools import partial
from typing import Any

import yaml

from blockport.converters.io.source import Source
from blockport.errors import ConfigError

MAX_DOCUMENT_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_YAML_VALUES = 300_000
"""Values are counted with aliases expanded. Each takes half a kilobyte while it is parsed."""
MAX_JSON_VALUES = 4_000_000
"""The largest tokenizers have about half as many."""
_BYTES_PER_VALUE = 64
_MAX_DIGITS = 100
_SURROGATE = re.compile("[\ud800-\udfff]")

_CHECK_THE_FILE = "Check that this is the right file, and that it is whole."
_CORRECT_IT = "Correct the file there, or restore it from a copy."
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
_AMBIGUOUS = re.compile(r"^[-+]?(0\d+|\d+(:\d+)+(\.\d*)?|[\d.]+(,[\d.]+)+([eE][-+]?\d+)?)$")

BaseLoader: type[yaml.SafeLoader] = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BaseDumper: type[yaml.SafeDumper] = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class AmbiguousText(str):
    """This is text that YAML versions or people read as different numbers, such as `010`, `1:30` or `1,024`.

    It is fine as a name, so it is refused only by a reader that needs the value.
    """

    line: int

    @property
    def problem(self) -> str:
        return (
            f"the value {self} on line {self.line} is ambiguous; write a plain number, with a dot for decimals and "
            "without leading zeros or separators, or quote it if it is text"
        )


class _Loader(BaseLoader):  # type: ignore[valid-type,misc]
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.style and _AMBIGUOUS.match(node.value):
            text = AmbiguousText(node.value)
            text.line = node.start_mark.line + 1
            return text
        if node.tag == "tag:yaml.org,2002:int":
            _check_digits(node.value)
        return super().construct_object(node, deep)


def _check_digits(digits: str) -> str:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"a whole number has over {_MAX_DIGITS} digits")
    return digits


class _Dumper(_BaseDumper):  # type: ignore[valid-type,misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Dumper.add_representer(
    AmbiguousText, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", f"{text}", "'")
)


def decode_text(data: bytes, name: object) -> str:
    """Decode UTF-8, or the UTF-16 or UTF-32 that the first bytes announce, as YAML and JSON both prescribe."""
    try:
        return _with_plain_line_ends(data.decode(json.detect_encoding(data))).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = _with_plain_line_ends(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise ConfigError(
            f"{name}: expected text in {error.encoding.upper()}, found the byte 0x{error.object[error.start]:02X} "
            f"on line {line}. Retype that character, or save the file as UTF-8."
        ) from None


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no encoding can write again."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def read_text(source: Source) -> str:
    file = source.file()
    if file.size > MAX_DOCUMENT_BYTES:
        raise ConfigError(
            f"{file}: expected a config of at most {MAX_DOCUMENT_BYTES:,} bytes, found {file.size:,}. {_CHECK_THE_FILE}"
        )
    return decode_text(file.read(0, file.size), file)


def read_document(source: Source) -> dict[str, Any]:
    return parse_document(read_text(source), source, json_only=source.name.endswith(".json"))


def read_optional(source: Source) -> dict[str, Any]:
    """Read a document, or return an empty one if the file does not exist."""
    return read_document(source) if source.is_file() else {}


def parse_document(text: str, name: object, *, json_only: bool = False) -> dict[str, Any]:
    document = parse_value(text, name, json_only=json_only)
    if not isinstance(document, dict):
        found = "nothing" if document is None else f"{document!r:.80}"
        raise ConfigError(f"{name}: expected keys and values, found {found}. {_CHECK_THE_FILE}")
    return document


def parse_value(text: str, name: object, *, json_only: bool = False) -> Any:
    if json_only or text.lstrip().startswith("{"):
        if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
            raise ConfigError(f"{name}: expected at most {MAX_JSON_VALUES:,} values, found more. {_CHECK_THE_FILE}")
        try:
            unique = partial(_unique, text=text, name=name)
            document = json.loads(text, object_pairs_hook=unique, parse_int=lambda digits: int(_check_digits(digits)))
            return _check_json(document, name)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            if json_only:
                raise ConfigError(f"{name}: expected JSON, found a fault: {error}. {_CORRECT_IT}") from None
    try:
        _check_yaml(text, name)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = _advise_on_yaml(text, error.problem_mark.line if error.problem_mark else 0)
        raise ConfigError(f"{name}: expected YAML, found a fault{where}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        # PyYAML raises the last three for a value that does not suit its tag, such as `!!bool maybe`.
        raise ConfigError(
            f"{name}: expected YAML, found a fault: {' '.join(str(error).split())}. {_CORRECT_IT}"
        ) from None


def _advise_on_yaml(text: str, fault: int) -> str:
    """Name a common slip on the faulty line or the one before it. The parser does not, and they are hard to see."""
    for number, line in list(enumerate(text.split("\n", fault + 1), 1))[max(fault - 1, 0) : fault + 1]:
        if line.lstrip(" ").startswith("\t"):
            return f"Indent line {number} with spaces, not tabs."
        if "\N{NO-BREAK SPACE}" in line:
            return f"Replace the no-break space on line {number} with a plain one."
        if line.startswith("```"):
            return f"Remove the Markdown fence on line {number}."
    return _CORRECT_IT


def dump_yaml(data: object, **options: Any) -> str:
    options = {"sort_keys": False, "allow_unicode": True, "width": 120, **options}
    text: str = yaml.dump(data, Dumper=_Dumper, **options)
    return text


def dump_json(data: object) -> str:
    return json.dumps(data, indent=2) + "\n"


def _too_deep(name: object) -> ConfigError:
    return ConfigError(f"{name}: expected at most {MAX_DEPTH} levels of nesting, found more. {_CHECK_THE_FILE}")


def _check_json(document: Any, name: object) -> Any:
    """Return the document, unless it is nested too deeply or holds text that is not Unicode."""
    level = [document]
    for _ in range(MAX_DEPTH):
        if not all(is_text(item) for item in level if isinstance(item, str)):
            raise ConfigError(
                f"{name}: expected Unicode text, found an escape for half of a surrogate pair. "
                "Write the whole character, or remove the escape."
            )
        containers = (item for item in level if isinstance(item, dict | list))
        level = [
            child for item in containers for child in ([*item, *item.values()] if isinstance(item, dict) else item)
        ]
    if level:
        raise _too_deep(name)
    return document


def _unique(pairs: list[tuple[str, Any]], text: str, name: object) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            try:
                _check_yaml(text.replace("\t", " "), name)  # JSON is YAML, and that parser knows the line.
            except yaml.YAMLError:
                break
        mapping[key] = value
    if len(mapping) < len(pairs):
        raise ConfigError(f"{name}: expected each key once, found `{key}` twice. Remove one of the two.")
    return mapping


class _Collection:
    """This holds the counts for a mapping or list whose end the scan has not reached."""

    def __init__(self, anchor: str | None, is_mapping: bool) -> None:
        self.anchor, self.is_mapping = anchor, is_mapping
        self.children, self.size, self.depth = 0, 1, 1
        self.keys: dict[Hashable, int] = {}


def _check_yaml(text: str, name: object) -> None:
    """Refuse duplicate keys, and anything that would be huge or endless once aliases are followed."""
    stack = [_Collection(None, False)]
    anchors: dict[str | None, tuple[int, int]] = {}
    values = 0
    for event in yaml.parse(text, BaseLoader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Collection(event.anchor, isinstance(event, yaml.MappingStartEvent)))
            if len(stack) > MAX_DEPTH:
                raise _too_deep(name)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size, depth = anchors[closed.anchor] = closed.size, closed.depth
        elif isinstance(event, yaml.ScalarEvent):
            size, depth = anchors[event.anchor] = 1 + len(event.value) // _BYTES_PER_VALUE, 0
            if stack[-1].is_mapping and stack[-1].children % 2 == 0 and event.value != "<<":
                if event.value in stack[-1].keys:
                    first = stack[-1].keys[event.value]
                    raise ConfigError(
                        f"{name}: the key `{event.value}` on line {line} repeats the one on line {first}. "
                        "Remove one of the two."
                    )
                stack[-1].keys[event.value] = line
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ConfigError(
                    f"{name}: the alias *{event.anchor} on line {line} has no finished anchor before it. "
                    "Define the anchor above it, or write out the value."
                )
            size, depth = anchors[event.anchor]
            if len(stack) + depth > MAX_DEPTH:
                raise _too_deep(name)
        else:
            continue
        values += 1 if isinstance(event, yaml.CollectionEndEvent) else size
        if values > MAX_YAML_VALUES:
            cause = "its aliases expand to" if isinstance(event, yaml.AliasEvent) else "it has"
            raise ConfigError(f"{name}: {cause} more than {MAX_YAML_VALUES:,} values. {_CHECK_THE_FILE}")
        parent = stack[-1]
        parent.children += 1
        parent.size += size
        parent.depth = max(parent.depth, depth + 1)
