"""This module gives the requests of `huggingface_hub` time limits, and turns its failures into blockport's errors.

Its versions use different HTTP libraries: requests before 1.0, and httpx or a fork of it since.
"""

import errno
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from blockport.errors import BlockportError, DiskFullError, UnavailableError

# These are multiples of HF_HUB_DOWNLOAD_TIMEOUT, which is 10 seconds unless the user sets it.
_QUERY_TIMEOUT = 3
_UPLOAD_TIMEOUT = 60

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_NETWORK_ERRORS = {"TransportError", "ConnectionError", "ChunkedEncodingError", "Timeout", "TimeoutError"}
# The Xet client's errors, and that for a download which was cut short, say what happened only in their text.
_STATUS_TEXT = re.compile(r"HTTP status (?:client|server) error \((\d{3})")
_NETWORK_TEXT = re.compile(
    "error sending request|error decoding response body|Request failed after|timed out|Consistency check failed"
)
_REFUSALS = {
    401: ("the Hub refused access", "Check the name, and the token if the model is private or gated"),
    403: ("the Hub refused access", "Check the token's rights, the account's quota, and the model's terms on the Hub"),
    404: ("the Hub has no such model, revision or file", "Check the name and the revision"),
}

_transfers: list[object] = []
"""These models are being transferred now. While there are none, the program's own requests are left alone."""


@contextmanager
def hub_requests(model: object, refusal: type[BlockportError]) -> Iterator[None]:
    """Within the block no request waits for ever. A failure raises `refusal`, unless trying again may help."""
    _transfers.append(model)
    try:
        _limit_sessions()
        yield
    except Exception as error:
        raise _explain(model, list(_causes(error)), refusal) from None
    finally:
        _transfers.remove(model)


def _limit_sessions() -> None:
    """Most methods of `HfApi` take no timeout, so it is set in their sessions, which are made anew now and then."""
    from huggingface_hub.utils import _http

    # The public setters would discard the proxies and certificates that the program has set up, and close its session.
    for name in ("_GLOBAL_CLIENT_FACTORY", "_GLOBAL_BACKEND_FACTORY"):
        if (factory := getattr(_http, name, None)) and not isinstance(factory, _LimitedFactory):
            setattr(_http, name, _LimitedFactory(factory))
    _limit(_http.get_session())


@dataclass(frozen=True)
class _LimitedFactory:
    factory: Callable[[], Any]

    def __call__(self) -> Any:
        return _limit(self.factory())


def _limit(session: Any) -> Any:
    if not isinstance(session.send, _LimitedSend):
        session.send = _LimitedSend(session.send)
    return session


@dataclass(frozen=True)
class _LimitedSend:
    send: Callable[..., Any]

    def __call__(self, request: Any, **options: Any) -> Any:
        if _transfers:
            seconds = _timeout(request.method, str(request.url))
            if hasattr(request, "extensions"):
                given = request.extensions.get("timeout", {})
                phases = ("connect", "read", "write", "pool")
                request.extensions["timeout"] = {phase: given.get(phase) or seconds for phase in phases}
            else:
                options["timeout"] = options.get("timeout") or seconds
        return self.send(request, **options)


def _timeout(method: str, url: str) -> float:
    """Return how many seconds the Hub may be silent. It answers an upload or commit only after checking the files."""
    from huggingface_hub import constants

    is_query = method in ("GET", "HEAD") or ("/api/" in url and "/commit/" not in url)
    return constants.HF_HUB_DOWNLOAD_TIMEOUT * (_QUERY_TIMEOUT if is_query else _UPLOAD_TIMEOUT)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(model: object, chain: list[BaseException], refusal: type[BlockportError]) -> BlockportError:
    if ours := next((each for each in chain if isinstance(each, BlockportError)), None):
        return ours
    text = " ".join(map(str, chain))
    status = _status(chain, text)
    if status is None and any(os.strerror(number) in text for number in _DISK_FULL):
        return DiskFullError(f"{model} cannot be transferred: the disk is full. Free some space, and try again.")
    said = next(filter(None, (getattr(each, "server_message", None) for each in chain)), None)
    if status in _REFUSALS:
        cause, advice = _REFUSALS[status]
        return refusal(f"{model}: {cause}{f' ({_brief(said)})' if said else ''}. {advice}.")
    failure = f"{model}: the transfer failed ({_brief(str(chain[0])) or type(chain[0]).__name__})."
    if _is_transient(chain, text, status):
        return UnavailableError(f"{failure} Check that the Hub can be reached, and try again later.")
    return refusal(f"{failure} Correct that, and try again.")


def _status(chain: list[BaseException], text: str) -> int | None:
    for error in chain:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
    return int(match[1]) if (match := _STATUS_TEXT.search(text)) else None


def _is_transient(chain: list[BaseException], text: str, status: int | None) -> bool:
    if status is not None:
        return status in (408, 429) or status >= 500
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    return bool(names & _NETWORK_ERRORS or _NETWORK_TEXT.search(text))


def _brief(text: str) -> str:
    """The text is cut between words, so that a token in it stays whole and can be hidden."""
    return textwrap.shorten(text, 500, placeholder=" ...", break_on_hyphens=False).removesuffix(".")
