"""This module answers with a revision as its caller may see it, and streams its reports' lists into the answer."""

from collections.abc import Iterable
from itertools import chain
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import StreamingResponse

from blockport.service.access.caller import Caller
from blockport.service.storage.blobs import BLOCK_SIZE, gather
from blockport.service.storage.reports import spliced
from blockport.service.zoo.catalogue import Zoo, shown_to
from blockport.service.zoo.schemas import Revision

InSummary = Annotated[
    bool,
    Query(description="Leave empty the lists of tensors, blocks and config changes in reports, which can be vast."),
]


def streamed_json(pieces: Iterable[bytes], status: int = 200, location: str | None = None) -> Response:
    """Call this in a thread. It makes the first MiB at once, so that an early error still gets its own status."""
    blocks, headers = gather(pieces), {"Location": location} if location else {}
    if len(first := next(blocks)) < BLOCK_SIZE:
        return Response(first, status, headers, "application/json")
    return StreamingResponse(chain([first], blocks), status, headers, "application/json")


def revision_response(
    zoo: Zoo, caller: Caller, revision: Revision, *, summary: bool = False, created: bool = False
) -> Response:
    document = shown_to(caller, revision).model_dump(mode="json")
    lists = [] if summary or not revision.reports else zoo.report_lists(revision.reference)
    # A report that has been added meanwhile comes last, and is left out.
    reports = zip((stored["report"] for stored in document["reports"]), lists, strict=False)
    pieces = spliced(document, reports, caller.conceal_json)
    return streamed_json(pieces, 201, revision.url) if created else streamed_json(pieces)
