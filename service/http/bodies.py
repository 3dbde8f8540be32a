"""No request body is read before its sender is authorized, none grows past its limit, and large ones are streamed."""

import asyncio
import io
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar

import anyio
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockport.errors import BlockportError
from blockport.service.http.problems import EarlyRefusal
from blockport.service.http.requesters import end_turn
from blockport.service.infra.errors import TooLargeError, UploadError
from blockport.service.infra.limits import Limit, Limits

T = TypeVar("T")

BYTES = {"type": "string", "format": "binary"}
_BATCH_SIZE = 2**20
_MOST_BYTES_WITHOUT_A_TOKEN = 2**16
_MOST_VALUES_TO_READ = 5000
_MOST_VALUES_TO_WRITE = 300_000


def raw_body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI entry for a body that the handler reads itself."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


class BodyGuard:
    """This middleware checks the sender and the size of a body, which FastAPI would parse before any dependency ran."""

    def __init__(self, app: ASGIApp, limits: Limits, authorize: Callable[[Request], Awaitable[None]]) -> None:
        self._app = app
        self._limits = limits
        self._authorize = authorize

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = commas = 0

        async def guarded_receive() -> Message:
            nonlocal size, commas
            limit: Limit = scope.get("body_limit", "max_request_size")
            try:
                if size == 0:
                    request = Request(scope)
                    await self._authorize(request)
                    self._limits.check(limit, int(request.headers.get("content-length", 0)))
                message = await receive()
                size += len(message.get("body", b""))
                self._limits.check(limit, size)
                if getattr(scope.get("route"), "body_field", None):
                    commas += message.get("body", b"").count(b",")
                self._check_parsing(scope, size, commas)
            except BlockportError as error:
                raise EarlyRefusal(error) from None
            return message

        has_body = scope["type"] == "http" and scope["method"] not in ("GET", "HEAD")
        await self._app(scope, guarded_receive if has_body else receive, send)

    def _check_parsing(self, scope: Scope, size: int, commas: int) -> None:
        """FastAPI parses JSON while all other requests wait, at a cost that grows with the number of its values."""
        caller = scope.get("state", {}).get("caller")
        if caller is None and size > _MOST_BYTES_WITHOUT_A_TOKEN:
            raise TooLargeError("That is too long for a request without a token. Send a shorter one.")
        # Only a writer lists files or models.
        writes = caller is not None and caller.right != "read"
        if commas > (
            most := max(3 * self._limits.max_files, _MOST_VALUES_TO_WRITE) if writes else _MOST_VALUES_TO_READ
        ):
            raise TooLargeError(f"A request with this token has at most {most:,} values. Send a shorter one.")


async def consume(request: Request, work: Callable[[Iterator[bytes]], T]) -> T:
    """Run `work` in a thread, on the blocks of a body that may be as large as an upload."""
    request.scope["body_limit"] = "max_upload_size"
    with closing(_pull(request, asyncio.get_running_loop())) as blocks:
        return await run_long(lambda: work(blocks))


async def run_long(work: Callable[[], T]) -> T:
    """Run work that may take hours in a thread that does not count against the pool for other requests."""
    end_turn()
    return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


def _pull(request: Request, loop: asyncio.AbstractEventLoop) -> Generator[bytes, None, None]:
    """Yield a body's blocks to a thread. The event loop receives the next batch while the thread handles this one."""
    body = request.stream()

    async def receive() -> list[bytes]:
        blocks, size = [], 0
        while size < _BATCH_SIZE and (block := await anext(body, b"")):
            blocks.append(block)
            size += len(block)
        return blocks

    pending = asyncio.run_coroutine_threadsafe(receive(), loop)
    try:
        while blocks := pending.result():
            pending = asyncio.run_coroutine_threadsafe(receive(), loop)
            yield from blocks
    except ClientDisconnect:
        raise UploadError("The connection closed before the upload was complete. Send it again.") from None
    finally:
        pending.cancel()


def as_file(blocks: Iterator[bytes] | Iterator[memoryview]) -> io.BufferedReader:
    return io.BufferedReader(_BlockReader(blocks))


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes] | Iterator[memoryview]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the whole buffer unless the blocks end, so that `peek` sees enough to recognise an archive."""
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                if (block := next(self._blocks, None)) is None:
                    break
                self._rest = memoryview(block)
            count = min(len(buffer) - filled, len(self._rest))
            buffer[filled : filled + count] = self._rest[:count]
            filled += count
            self._rest = self._rest[count:]
        return filled
