"""A connection sends requests to the REST API, and retries after a break or a restart of the server."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import httpcore
import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError, to_json
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from blockport import errors
from blockport.errors import BlockportError, RemoteError, UnavailableError, UsageError, VerificationError
from blockport.service.zoo.names import ModelName, parse_reference
from blockport.service.zoo.schemas import CommitRequest, Content, Revision, UploadPlan, UploadRequest

if TYPE_CHECKING:
    from blockport.service.http.problems import Problem

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

_SILENT_SECONDS = 60
_ERRORS: dict[str, type[BlockportError]] = {
    kind.code: kind
    for kind in (
        UsageError,
        UnavailableError,
        errors.AmbiguousCheckpointError,
        errors.CheckpointError,
        errors.ConfigError,
        errors.MissingDependencyError,
        errors.OutputError,
        errors.UnsupportedTargetError,
    )
}

# httpx has no option for this. With its reads of 64 KiB, a download takes four times as much of the processor.
httpcore.HTTP11Connection.READ_NUM_BYTES = 2**20


def error_of(problem: "Problem") -> BlockportError:
    """Return the exception that the same cause would raise on this machine, or else a RemoteError."""
    if problem.report is not None:
        return VerificationError(problem.detail, problem.report)
    if problem.code in _ERRORS:
        return _ERRORS[problem.code](problem.detail)
    return RemoteError(problem.detail, problem.code)


class TransferError(UnavailableError):
    """The connection broke or the server is unavailable, so the request is worth repeating at once."""


class Connection:
    """Threads may share a connection."""

    def __init__(self, url: str, token: str | None = None, *, retries: int = 8) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.userinfo:
            raise UsageError("The server's address cannot be used. Write it as http://HOST:PORT or https://HOST.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError("The token has characters that no token has. Copy it again.")
        self.url = url.rstrip("/")
        self._retries = retries
        self._answered = False
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers)

    def close(self) -> None:
        self._http.close()

    def revision(self, reference: str) -> Revision:
        """Fetch the revision that `owner/name[@revision]` names."""
        model, revision = parse_reference(reference)
        return self.call(Revision, "GET", f"/v1/models/{model}/revisions/{revision}")

    def begin_uploads(self, model: ModelName, files: Sequence[Content]) -> UploadPlan:
        return self.call(UploadPlan, "POST", f"/v1/models/{model}/uploads", UploadRequest(files=list(files)))

    def commit(self, model: ModelName, request: CommitRequest) -> Revision:
        body = request.model_dump(exclude_unset=True)
        return self.call(Revision, "POST", f"/v1/models/{model}/commits?heartbeat=true", body)

    def call(
        self, answer: type[R], method: str, url: str, body: object = None, query: Mapping[str, object] | None = None
    ) -> R:
        """Send a request with a JSON body, retry it if need be, and parse the answer."""
        request: dict[str, Any] = {}
        if body is not None:
            request.update(content=_as_json(body), headers={"Content-Type": "application/json"})
        if query is not None:
            request.update(params={name: value for name, value in query.items() if value is not None})
        return self.parse(answer, self.retry(lambda: self.send(method, url, **request)))

    def parse(self, answer: type[R], document: object) -> R:
        try:
            return answer.model_validate(json.loads(document) if isinstance(document, bytes) else document)
        except ValueError:
            raise UsageError(
                f"{self.url} is not a blockport server of a release that this one understands. "
                "Check the address, and install the release that the server runs."
            ) from None

    def send(self, method: str, url: str, **request: Any) -> bytes:
        """Send the request once, without retrying, and return the answer's body."""
        body = bytearray()
        try:
            with self.stream(method, url, **request) as response:
                for block in response.iter_bytes():
                    body += block
        except TransferError:
            # After a heartbeat the status has gone out, so an error comes as the body and a cut connection.
            if body and (problem := _problem_in(bytes(body))):
                raise self._refusal(problem.status, problem) from None
            raise
        return bytes(body)

    @contextmanager
    def stream(self, method: str, url: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, url, timeout=_timeout(method, url), **request) as response:
                self._answered = True
                if not response.is_success:
                    raise self._refusal(response.status_code, _problem_in(response.read()))
                yield response
        except httpx.RequestError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            if not self._answered and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise UnavailableError(
                    f"Cannot reach {self.url}: {reason}. Check that `blockport serve` runs there."
                ) from None
            if not self._answered and isinstance(error, httpx.TimeoutException):
                raise UnavailableError(
                    f"{self.url} does not answer. Check the address, and the server's log."
                ) from None
            raise TransferError(f"Lost the connection to {self.url}: {reason}. Run again to resume.") from None

    def retry(self, attempt: Callable[[], T], bytes_moved: Callable[[], int] = lambda: 0) -> T:
        """Retry for about a minute after a temporary fault, and start that minute anew when more bytes have moved."""
        most = bytes_moved()

        def restart_after_progress(state: RetryCallState) -> None:
            nonlocal most
            if bytes_moved() > most:
                most, state.attempt_number = bytes_moved(), 1

        return Retrying(
            retry=retry_if_exception_type(TransferError),
            after=restart_after_progress,
            wait=wait_exponential(0.25, max=30),
            stop=stop_after_attempt(self._retries + 1),
            reraise=True,
        )(attempt)

    def _refusal(self, status: int, problem: "Problem | None") -> BlockportError:
        if status in (502, 503, 504) or (status in (408, 429) and problem is None):
            reason = problem.detail.removesuffix(".") if problem else f"status {status}"
            return TransferError(f"{self.url} is not available: {reason}. Run again to resume.")
        if problem is None:
            return UsageError(
                f"{self.url} answered with status {status}, and not as blockport does. Check the address."
            )
        return error_of(problem)


def _as_json(body: object) -> bytes:
    try:
        return to_json(body, fallback=list)  # Block numbers may come as a range.
    except (PydanticSerializationError, TypeError) as error:
        raise UsageError(f"An argument cannot be sent as JSON: {error}. Give text, numbers or lists.") from None


def _problem_in(body: bytes) -> "Problem | None":
    # This loads the web framework, for which a request that succeeds should not wait.
    from blockport.service.http.problems import Problem

    try:
        return Problem.model_validate_json(body)
    except ValidationError:
        return None


def _timeout(method: str, url: str) -> httpx.Timeout:
    """Allow more time where the server answers only after storing a part, or may be too old to send a heartbeat."""
    patience = 60 if url.endswith("heartbeat=true") else 5 if method == "PUT" else 1
    return httpx.Timeout(_SILENT_SECONDS * patience, connect=10)
