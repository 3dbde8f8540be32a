"""A message names an option as its reader would write it: as a flag, or as a field of a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_as_fields = ContextVar("options_as_fields", default=False)
_OPERATORS_OPTIONS = {"judge": "the server's `BLOCKPORT_JUDGES`"}
"""A request has no field for these options."""
_FLAGS = {"source_config": "--config (in an edit, --source-config)"}


def option(name: str) -> str:
    """Spell the option `code_date` as `--code-date`, unless the caller has chosen `options_as_fields`."""
    if _as_fields.get():
        return _OPERATORS_OPTIONS.get(name, f"`{name}`")
    return _FLAGS.get(name, "--" + name.replace("_", "-"))


@contextmanager
def options_as_fields() -> Iterator[None]:
    """Make the messages that this thread builds within the block name the fields of a request."""
    token = _as_fields.set(True)
    try:
        yield
    finally:
        _as_fields.reset(token)
