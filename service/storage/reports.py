"""A report's lists grow with its model, so they are stored apart from the rest, and the server never parses them.

What is left is the report's summary: the same fields, with those lists empty. The lists are the members of one zip.
Each is named by its place in the report, and holds JSON with one item on each line. They are sent as they were stored,
so a new field in their items needs a migration.
"""

import io
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar
from zipfile import ZIP_DEFLATED, ZipFile

from pydantic import BaseModel
from pydantic_core import to_json

from blockport.converters.core.report import ConversionReport
from blockport.errors import VerificationError
from blockport.service.storage.blobs import BLOCK_SIZE

R = TypeVar("R", bound=BaseModel)
_Document = dict[str, Any]

_LISTS = ("config_changes", "tensor_moves", "dropped", "tensors", "edit.blocks", "edit.tensors")


@dataclass(frozen=True)
class Packed(Generic[R]):
    """A packed report is cheap to hold, to send to another process and to store, whatever the size of its model."""

    summary: R
    lists: bytes | None
    """This is None if the summary is the whole report."""

    def updated(self, **fields: object) -> Self:
        return replace(self, summary=self.summary.model_copy(update=fields))

    def unpack(self, conceal: Callable[[bytes], bytes] = bytes) -> R:
        """Return the whole report. That is heavy work for a large model."""
        document = self.summary.model_dump(mode="json")
        return self.summary.model_validate_json(b"".join(spliced(document, [(document, self.lists)], conceal)))


class PackedVerificationError(VerificationError):
    """A job's process raises this error in place of its base. Its `report` is only the summary."""

    def __init__(self, message: str, packed: Packed[ConversionReport]) -> None:
        super().__init__(message, packed.summary)
        self.lists = packed.lists

    def __reduce__(self) -> tuple[Any, Any]:
        return type(self), (str(self), Packed(self.report, self.lists))


def pack(report: R) -> Packed[R]:
    document, lists = report.model_dump(mode="json"), io.BytesIO()
    with ZipFile(lists, "w", ZIP_DEFLATED) as archive:
        for place in (*_LISTS, *(f"checks.{name}.blocks" for name in document.get("checks", ()))):
            holder, key = _find(document, place)
            if items := holder.get(key):
                archive.writestr(place, b"[%b]" % b",\n".join(to_json(item, inf_nan_mode="null") for item in items))
                holder[key] = []
    return Packed(report.model_validate(document), lists.getvalue())


def spliced(
    document: _Document,
    reports: Iterable[tuple[_Document, bytes | None]],
    conceal: Callable[[bytes], bytes] = bytes,
) -> Iterator[bytes]:
    """Yield a document as one line of JSON, in which each of its reports has its lists again.

    `reports` pairs the summaries that lie within `document` with their lists. `conceal` gets whole items of those.
    """
    marker, members = secrets.token_hex(16), list[tuple[ZipFile, str]]()
    for summary, lists in reports:
        if lists is not None:
            archive = ZipFile(io.BytesIO(lists))
            for place in archive.namelist():
                holder, key = _find(summary, place)
                holder[key] = f"{marker}{len(members)}"
                members.append((archive, place))
    first, *rest = re.split(rf'"{marker}(\d+)"'.encode(), to_json(document, inf_nan_mode="null"))
    yield first
    for number, following in zip(rest[::2], rest[1::2], strict=True):
        archive, place = members[int(number)]
        with archive.open(place) as member:
            while block := member.read(BLOCK_SIZE) + member.readline():
                yield conceal(block).replace(b"\n", b"")
        yield following


def _find(report: _Document, place: str) -> tuple[_Document, str]:
    *parents, key = place.split(".")
    for name in parents:
        report = report.get(name) or {}
    return report, key
