"""This client of the REST API retries after a broken connection or a restart of the server."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from blockport.converters.core.options import Progress
from blockport.errors import BlockportError, UnavailableError, UsageError
from blockport.service.http.problems import Problem
from blockport.service.jobs.engine.schemas import UNFINISHED
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.zoo.names import ModelName, parse_reference
from blockport.service.zoo.schemas import CommitRequest, Content, Revision, UploadPlan, UploadRequest

if TYPE_CHECKING:
    from blockport.service.jobs.schemas import Job

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)

_POLL_SECONDS = 0.25
_SILENT_SECONDS = 60


class RemoteError(BlockportError):
    """The server refused a request."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem


class TransferError(BlockportError):
    """The connection broke or the server is unavailable, so the same request may work later."""

    code = UnavailableError.code


class Client:
    """Threads may share a client. `transfer.push` and `transfer.pull` move whole folders with it."""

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def revision(self, reference: str) -> Revision:
        """Fetch the revision that `owner/name[@revision]` names."""
        model, revision = parse_reference(reference)
        return self._call(Revision, "GET", f"/v1/models/{model}/revisions/{revision}")

    def begin_uploads(self, model: ModelName, files: Sequence[Content]) -> UploadPlan:
        return self._call(UploadPlan, "POST", f"/v1/models/{model}/uploads", UploadRequest(files=list(files)))

    def commit(self, model: ModelName, request: CommitRequest) -> Revision:
        return self._call(Revision, "POST", f"/v1/models/{model}/commits", request)

    def convert(self, request: ConversionRequest) -> "Job":
        """Start a conversion. This is safe to repeat, since equal requests share their job or its result."""
        return self._call(_job_schema(), "POST", "/v1/conversions", request)

    def job(self, job_id: str) -> "Job":
        return self._call(_job_schema(), "GET", f"/v1/jobs/{quote(job_id, safe='')}")

    def wait(self, job: "Job", progress: Progress | None = None) -> "Job":
        """Poll the job until it ends, and return it whether or not it succeeded."""
        while job.status in UNFINISHED:
            time.sleep(_POLL_SECONDS)
            job = self.job(job.id)
            if progress:
                step = job.progress
                progress(*((step.stage, step.done, step.total) if step else (job.status, 0, 0)))
        return job

    def send(self, method: str, url: str, **request: Any) -> httpx.Response:
        """Send the request once, without retrying."""
        with self.stream(method, url, **request) as response:
            response.read()
            return response

    @contextmanager
    def stream(self, method: str, url: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, url, timeout=_timeout(method, url), **request) as response:
                self._answered = True
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            if not self._answered and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise UsageError(
                    f"Cannot reach {self.url}: {reason}. Check that `blockport serve` runs there."
                ) from None
            if not self._answered and isinstance(error, httpx.TimeoutException):
                raise UsageError(f"{self.url} does not answer. Check the address, and the server's log.") from None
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

    def _call(self, answer: type[R], method: str, url: str, body: BaseModel | None = None) -> R:
        document = None if body is None else body.model_dump(mode="json", exclude_unset=True)
        response = self.retry(lambda: self.send(method, url, json=document))
        try:
            return answer.model_validate_json(response.content)
        except ValidationError:
            raise UsageError(
                f"{self.url} is not a blockport server of a release that this one understands. "
                "Check the address, and install the release that the server runs."
            ) from None

    def _refusal(self, response: httpx.Response) -> BlockportError:
        status = response.status_code
        try:
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            problem = None
        if status in (502, 503, 504) or (status in (408, 429) and problem is None):
            reason = problem.detail.removesuffix(".") if problem else f"status {status}"
            return TransferError(f"{self.url} is not available: {reason}. Run again to resume.")
        if problem is None:
            return UsageError(
                f"{self.url} answered with status {status}, and not as blockport does. Check the address."
            )
        return RemoteError(problem)


def _job_schema() -> type["Job"]:
    # This loads every kind of job and the database's library, for which `push` and `pull` should not wait.
    from blockport.service.jobs.schemas import Job

    return Job


def _timeout(method: str, url: str) -> httpx.Timeout:
    """Allow more time where the server answers only after storing a part, or after hashing a whole file."""
    ends_upload = "/v1/uploads/complete" in url or url.endswith("/commits")
    patience = 60 if ends_upload else 5 if method == "PUT" else 1
    return httpx.Timeout(_SILENT_SECONDS * patience, connect=10)
