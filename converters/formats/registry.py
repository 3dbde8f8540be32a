"""The registry lists the checkpoint formats. It imports none until it is needed, which keeps `--help` quick."""

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from blockport.errors import UsageError
from blockport.plugins import load_plugins

if TYPE_CHECKING:
    from blockport.converters.core.format import Format, Target

PLUGIN_GROUP = "blockport.formats"
"""Another package adds a format by naming its `Format` class in an entry point of this group."""

# Each line has a format's class, and its targets as `--help` lists them. The first to detect a folder reads it.
_BUILT_IN = {
    "fast_llm.format:FastLLMFormat": "fast-llm (0.4), fast-llm-0.3, fast-llm-0.2-split, fast-llm-resume",
    "megatron.format:MegatronFormat": "",
    "pytorch.format:PyTorchFormat": "",
    "native:NativeFormat": "blockport",
    "huggingface.format:HuggingFaceFormat": "hf, hf:TYPE",
}


@cache
def _plugins() -> "list[Format]":
    return [plugin() for plugin in load_plugins(PLUGIN_GROUP)]


@cache
def _built_in(name: str) -> "Format":
    made: Format = resolve_name(f"{__package__}.{name}")()
    return made


def formats() -> "Iterator[Format]":
    """Yield the formats in the order of detection. Plugins come first, since `hf` takes any `config.json`."""
    yield from _plugins()
    yield from map(_built_in, _BUILT_IN)


def targets() -> "dict[str, Target]":
    """Return every target by name, in the order in which users see them."""
    return {name: target for each in _alphabetical() for name, target in each.targets.items()}


def titles() -> dict[str, str]:
    """Return the title that pages show for each value of `Origin.format`."""
    return {name: title for each in _alphabetical() for name, title in each.titles.items()}


def _alphabetical() -> "list[Format]":
    return sorted(formats(), key=lambda each: list(each.targets))


def format_of(target: str) -> "Format":
    """Return the format that writes a target, and refuse a name that no format has."""
    for each in formats():
        if target in each.targets:
            return each
    raise UsageError(f"Invalid to {target!r:.80}: no format has this name. Choose one of {', '.join(targets())}.")


def config_files() -> list[str]:
    """Return the names of the files that describe a checkpoint in any format."""
    return list(dict.fromkeys(name for each in formats() for name in each.config_files))


def targets_for_help() -> str:
    return ", ".join(
        sorted([*filter(None, _BUILT_IN.values()), *(name for each in _plugins() for name in each.targets)])
    )
