"""This module makes the one file of code with which a native checkpoint runs where blockport is not installed."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.option_names import option
from blockport.converters.core.output import Files
from blockport.converters.formats import registry
from blockport.errors import UnsupportedTargetError, UsageError
from blockport.model.config.base import Config
from blockport.model.document import SHIM_FILE

STANDALONE_RUNS_IN = "transformers 4.57 or 5 with trust_remote_code=True, with nothing else to install"

_IMPORTER = "model/standalone/importer.py"
_OWN_NAME = re.compile(r'(?:(?<=from )|(?<=import )|(?<="))blockport(?=\.)')
_PYDANTIC = re.compile(r"^from pydantic(_core)? import", re.MULTILINE)


def check_standalone_target(target: str) -> None:
    if not registry.format_of(target).targets[target].standalone:
        raise UsageError(
            f"An output of {target} cannot be standalone, since it does not load with torch and transformers alone. "
            f"Convert to hf or blockport, or leave out {option('standalone')}."
        )


def with_standalone_code(files: Files, checkpoint: Checkpoint) -> Files:
    """Put the whole model's code in place of a native checkpoint's line that imports blockport."""
    if SHIM_FILE not in files.documents:
        checkpoint.log.note("transformers has this type built in, so the output is standalone without any code.")
        return files
    if foreign := next(_foreign_classes(checkpoint.config), None):
        raise UnsupportedTargetError(
            f"The model uses {foreign.__module__}.{foreign.__name__}, and a standalone folder has only blockport's own "
            f"code. Leave out {option('standalone')}, and have its users install that package and blockport."
        )
    return replace(files, documents={**files.documents, SHIM_FILE: standalone_code()})


@cache
def standalone_code() -> bytes:
    """Join the source of every module of `model`, and of the errors, to the importer that serves them."""
    root = resources.files("blockport")
    sources = {"__init__.py": "", "errors.py": (root / "errors.py").read_text("utf-8")}
    sources |= _sources_in(root / "model", "model")
    importer = sources.pop(_IMPORTER)
    # Folders from different releases can share a process, since each version of the code has its own package.
    package = f"blockport_{hashlib.sha256(repr(sources).encode()).hexdigest()[:12]}"
    entries = []
    for path, source in sources.items():
        source = _PYDANTIC.sub("from blockport.model.standalone.plain_pydantic import", source)
        source = _OWN_NAME.sub(package, source).replace("\\", "\\\\").replace("'''", r"\'\'\'")
        entries.append(f"SOURCES[{path!r}] = '''\\\n{source}'''\n")
    last = f"globals().update(import_classes({package!r}, SOURCES))\n"
    return "\n".join([importer, "\nSOURCES = {}\n", *entries, last]).encode()


def _sources_in(folder: Traversable, path: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            sources |= _sources_in(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py"):
            sources[f"{path}/{entry.name}"] = entry.read_text("utf-8")
    return sources


def _foreign_classes(value: object) -> Iterator[type]:
    if isinstance(value, Config):
        if not type(value).__module__.startswith("blockport.model."):
            yield type(value)
        value = vars(value)
    if isinstance(value, dict):
        for child in value.values():
            yield from _foreign_classes(child)
