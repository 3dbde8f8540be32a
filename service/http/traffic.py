"""Each request gets an id, a line in the log, and a count in the metrics."""

import logging
import re
import secrets
import time
from http import HTTPMethod
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockport.errors import BlockportError
from blockport.service.infra.logs import labelled

_HEADER = "X-Request-ID"
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PROBES = ("/healthz", "/readyz", "/metrics")

_logger = logging.getLogger(__name__)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_SECONDS = Histogram(
    "blockport_http_request_seconds",
    "Requests to this process, and how long they took.",
    ["method", "route", "status"],
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 15, 120),
    registry=REGISTRY,
)
_BYTES = Counter("blockport_http_bytes", "Bodies that this process has moved.", ["direction"], registry=REGISTRY)


class Traffic:
    """This middleware wraps the whole application, so that it also sees the responses to unexpected errors."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._received, self._sent = _BYTES.labels("received"), _BYTES.labels("sent")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(_HEADER, "")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        started, status = time.perf_counter(), 500

        async def counted_receive() -> Message:
            message = await receive()
            self._received.inc(len(message.get("body", b"")))
            return message

        async def counted_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[_HEADER] = request_id
            self._sent.inc(len(message.get("body", b"")))
            await send(message)

        with labelled(request_id=request_id):
            try:
                await self._app(scope, counted_receive, counted_send)
            except Exception as error:  # It has been answered with a 500, or else uvicorn drops the connection.
                if refusal := _late_refusal(error):
                    _logger.warning("The response was cut short: %s", refusal)
                else:
                    _logger.exception("The request failed")
            finally:
                _record(scope, status, time.perf_counter() - started)


def _late_refusal(error: BaseException) -> str | None:
    """Find the message of a refusal that came after a streamed response had begun, as Starlette wraps it."""
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return _late_refusal(error.exceptions[0])
    cause = error.__cause__ if isinstance(error, RuntimeError) else error
    return str(cause) if isinstance(cause, BlockportError) else None


def _record(scope: Scope, status: int, seconds: float) -> None:
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    _SECONDS.labels(method, getattr(scope.get("route"), "path", "none"), status).observe(seconds)
    query = scope["query_string"].decode("ascii", "backslashreplace")
    path = quote(scope["path"], errors="replace") + (query and f"?{query}")
    client = scope["client"][0] if scope.get("client") else None
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4), "client": client}
    level = logging.DEBUG if scope["path"] in _PROBES and status == 200 else logging.INFO
    _logger.log(level, "%s %s %d", method, path, status, extra={"fields": fields})
