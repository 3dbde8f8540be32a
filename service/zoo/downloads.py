"""The responses that carry a revision's content."""

import re
import tarfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from urllib.parse import quote

from fastapi import HTTPException, Request
from fastapi.responses import StreamingResponse

from blockport.service.storage.blobs import Blob, BlobStore
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.schemas import Revision

TAR = "application/x-tar"
BINARY = "application/octet-stream"

_RANGE = re.compile(
    r"bytes=\s*(?:(?P<first>\d{1,20})-(?P<last>\d{1,20})?|-(?P<tail>\d{1,20}))\s*(?P<more>,.*)?", re.I | re.A
)


def file_response(request: Request, blobs: BlobStore, blob: Blob, path: str, etag: str) -> StreamingResponse:
    # Always an opaque attachment: an uploaded page must not run with this server's origin.
    headers = _attachment(PurePosixPath(path).name, etag) | {"Accept-Ranges": "bytes"}
    unchanged = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
    span = _span(request.headers["range"], blob.size) if unchanged and "range" in request.headers else None
    start, end = span or (0, blob.size)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
    headers["Content-Length"] = str(end - start)
    body = iter(()) if request.method == "HEAD" else blobs.read(blob, start, end)
    # The first block is read here, so that an outage of the store is still an error response and not a cut body.
    return StreamingResponse(chain(list(islice(body, 1)), body), 206 if span else 200, headers, BINARY)


def _span(header: str, size: int) -> tuple[int, int] | None:
    """None for several ranges, which HTTP lets a server answer with the whole."""
    match = _RANGE.fullmatch(header)
    if match is None or (match["last"] and int(match["last"]) < int(match["first"])):
        raise HTTPException(400, "The Range header is malformed. Write `bytes=FIRST-LAST`.")
    if match["more"]:
        return None
    start = max(size - int(match["tail"]), 0) if match["tail"] else int(match["first"])
    if start >= size:
        raise HTTPException(416, "The range is outside the file.", {"Content-Range": f"bytes */{size}"})
    return start, min(int(match["last"] or size) + 1, size)


def archive_response(request: Request, zoo: Zoo, revision: Revision) -> StreamingResponse:
    """A tar of the revision's files. The catalogue gives its length, and its bytes are the same every time."""
    pieces: list[bytes | Blob] = []
    for path, blob in zoo.blobs(revision.reference).items():
        member = tarfile.TarInfo(path)
        member.size, member.mtime = blob.size, int(revision.created_at.timestamp())
        pieces += [member.tobuf(tarfile.PAX_FORMAT, encoding="utf-8"), blob, bytes(-blob.size % tarfile.BLOCKSIZE)]
    pieces.append(bytes(2 * tarfile.BLOCKSIZE))
    headers = _attachment(f"{revision.model.partition('/')[2]}-{revision.revision[:8]}.tar", revision.revision)
    headers["Content-Length"] = str(revision.size + sum(len(piece) for piece in pieces if isinstance(piece, bytes)))
    return StreamingResponse(_stream(zoo.data.blobs, [] if request.method == "HEAD" else pieces), 200, headers, TAR)


def _attachment(name: str, etag: str) -> dict[str, str]:
    named = f'filename="{name}"' if quote(name) == name else f"filename*=utf-8''{quote(name)}"
    return {"Content-Disposition": f"attachment; {named}", "ETag": f'"{etag}"', "X-Content-Type-Options": "nosniff"}


def _stream(blobs: BlobStore, pieces: list[bytes | Blob]) -> Iterator[bytes]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, bytes) else blobs.read(piece, 0, piece.size)
