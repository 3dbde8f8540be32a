"""These functions turn a form's fields into a job's request, and a request back into fields."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError

from blockport.converters.core.options import ReadOptions
from blockport.converters.io.documents import dump_yaml
from blockport.errors import UsageError
from blockport.service.access.guard import TheCaller
from blockport.service.jobs.routes import TheEngine
from blockport.service.web.words import field_label

R = TypeVar("R", bound=BaseModel)

_WHOLE_NUMBERS = ("context_length", "vocab_size", "seed")
_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}


def read_request(kind: type[R], fields: Mapping[str, str], **given: object) -> R:
    """Build a request from the fields that bear the names of its options, and from the `given` values.

    A given None leaves its option at the default. An error names the field by its label.
    """
    typed = {
        name: _read(name, fields[name].strip()) for name in kind.model_fields.keys() & fields.keys() - given.keys()
    }
    try:
        return kind.model_validate(typed | {name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise UsageError(" ".join(dict.fromkeys(map(_explain, error.errors())))) from None


def _read(name: str, text: str) -> str | int:
    # A request may count in bytes, but nobody means that by a 5 in a form.
    if name == "max_shard_size" and not any(map(str.isalpha, text)):
        raise UsageError(f"The largest weight file, {text}, has no unit. Write a size such as 500MB or 5GB.")
    if name not in _WHOLE_NUMBERS:
        return text
    # pydantic would read 4.000 as 4.
    if not text.isdecimal() or len(text) > 20:
        what = field_label(name).lower()
        raise UsageError(f"The {what}, {text:.80}, is not a plain number. Write only digits, such as 4096.")
    return int(text)


def _explain(fault: Mapping[str, Any]) -> str:
    label = field_label(str(fault["loc"][0])) if fault["loc"] else "The form"
    if fault["type"] == "missing":
        return f"Fill in “{label}”."
    return f"“{label}” is not valid. {fault['msg'].removeprefix('Value error, ').rstrip('.')}."


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def fields_of(request: Mapping[str, Any]) -> dict[str, str]:
    """Return the fields that state a stored request. A list has a line for each item, and a mapping is YAML."""
    fields = {}
    for name, value in request.items():
        if name == "max_shard_size":
            fields[name] = next(f"{value // size}{unit}" for unit, size in _UNITS.items() if value % size == 0)
        elif isinstance(value, list):
            fields[name] = "\n".join(map(str, value))
        elif isinstance(value, dict):
            fields[name] = dump_yaml(value)
        elif value is True:
            fields[name] = "on"
        elif value is not None and value is not False:
            fields[name] = str(value)
    return fields


def _earlier(engine: TheEngine, caller: TheCaller, again: str | None = None) -> dict[str, Any]:
    """Return the request of the job that `?again=ID` names, which the form then offers for correction."""
    return dict(engine.store.get(caller, again).request) if again else {}


def _stated_options(request: Request) -> dict[str, str]:
    return {name: value for name in ReadOptions.model_fields if (value := request.query_params.get(name))}


Earlier = Annotated[dict[str, Any], Depends(_earlier)]
StatedOptions = Annotated[dict[str, str], Depends(_stated_options)]
"""These are the readers' options in the page's address, for a revision that cannot be read without them."""
