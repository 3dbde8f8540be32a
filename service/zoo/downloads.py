"""These responses stream a revision's files, one at a time or together as a tar."""

import asyncio
import re
import tarfile
from collections.abc import Generator, Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

import anyio
from fastapi import HTTPException, Request, Response
from starlette.types import Receive, Scope, Send

from blockport.service.storage.blobs import Blob, BlobStore
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.schemas import RevisionSummary

TAR = "application/x-tar"
BINARY = "application/octet-stream"

# A piece is literal bytes, or a blob with the start and the end of a range in it.
_Piece = bytes | tuple[Blob, int, int]

_RANGE = re.compile(
    r"bytes=\s*(?:(?P<first>\d{1,20})-(?P<last>\d{1,20})?|-(?P<tail>\d{1,20}))\s*(?P<more>,.*)?", re.I | re.A
)


class _Download(Response):
    """This response streams blocks, and releases them and their file as soon as the client disconnects.

    Starlette's StreamingResponse cancels itself then, which leaves both to the garbage collector.
    """

    def __init__(
        self, blocks: Generator[bytes, None, None], status: int, headers: dict[str, str], media_type: str
    ) -> None:
        super().__init__(None, status, headers, media_type)
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            # The first block is read first, so that an outage of the store is an error response and not a cut body.
            block = await self._next_block()
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while block is not None and not disconnect.done():
                await send({"type": "http.response.body", "body": block, "more_body": True})
                block = await self._next_block()
            await send({"type": "http.response.body"})
        finally:
            block = None  # An error's traceback would keep the block in memory.
            disconnect.cancel()
            self._blocks.close()

    async def _next_block(self) -> bytes | None:
        return await anyio.to_thread.run_sync(lambda: next(self._blocks, None))


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def file_response(request: Request, blobs: BlobStore, blob: Blob, path: str, etag: str) -> Response:
    # A file is always an opaque attachment, since an uploaded page must not run with this server's origin.
    headers = _attachment(PurePosixPath(path).name, etag) | {"Accept-Ranges": "bytes"}
    unchanged = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
    span = _span(request.headers["range"], blob.size) if unchanged and "range" in request.headers else None
    start, end = span or (0, blob.size)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
    headers["Content-Length"] = str(end - start)
    pieces = [] if request.method == "HEAD" else [(blob, start, end)]
    return _Download(_stream(blobs, pieces), 206 if span else 200, headers, BINARY)


def _span(header: str, size: int) -> tuple[int, int] | None:
    """Parse a Range header. Return None for several ranges, which a server may answer with the whole file."""
    match = _RANGE.fullmatch(header)
    if match is None or (match["last"] and int(match["last"]) < int(match["first"])):
        raise HTTPException(400, "The Range header is malformed. Write `bytes=FIRST-LAST`.")
    if match["more"]:
        return None
    start = max(size - int(match["tail"]), 0) if match["tail"] else int(match["first"])
    if start >= size:
        raise HTTPException(
            416, f"The range is outside the file. Ask for bytes below {size}.", {"Content-Range": f"bytes */{size}"}
        )
    return start, min(int(match["last"] or size) + 1, size)


def archive_response(request: Request, zoo: Zoo, revision: RevisionSummary) -> Response:
    """Stream a tar of the revision's files. Its length is known in advance, and its bytes are the same every time."""
    pieces: list[_Piece] = []
    for path, blob in zoo.blobs(revision.reference).items():
        member = tarfile.TarInfo(path)
        member.size, member.mtime = blob.size, int(revision.created_at.timestamp())
        header = member.tobuf(tarfile.PAX_FORMAT, encoding="utf-8")
        pieces += [header, (blob, 0, blob.size), bytes(-blob.size % tarfile.BLOCKSIZE)]
    pieces.append(bytes(2 * tarfile.BLOCKSIZE))
    headers = _attachment(f"{revision.model.partition('/')[2]}-{revision.revision[:8]}.tar", revision.revision)
    headers["Content-Length"] = str(revision.size + sum(len(piece) for piece in pieces if isinstance(piece, bytes)))
    return _Download(_stream(zoo.data.blobs, [] if request.method == "HEAD" else pieces), 200, headers, TAR)


def _attachment(name: str, etag: str) -> dict[str, str]:
    named = f'filename="{name}"' if quote(name) == name else f"filename*=utf-8''{quote(name)}"
    return {"Content-Disposition": f"attachment; {named}", "ETag": f'"{etag}"', "X-Content-Type-Options": "nosniff"}


def _stream(blobs: BlobStore, pieces: Sequence[_Piece]) -> Generator[bytes, None, None]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, bytes) else blobs.read(*piece)
