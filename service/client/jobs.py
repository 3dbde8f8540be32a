"""A `RemoteJob` follows one job of a server, and gives its result the class that belongs to its kind."""

import time
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast
from urllib.parse import quote

from blockport.converters.core.options import Progress
from blockport.errors import RemoteError, UsageError
from blockport.service.client.connection import Connection, error_of

if TYPE_CHECKING:
    from blockport.service.jobs.engine.schemas import JobState, Result, Status

R = TypeVar("R", bound="Result", covariant=True)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2


class RemoteJob(Generic[R]):
    """A job runs on the server whether or not anything waits for it. `Client.job` finds it again by its `id`."""

    def __init__(self, connection: Connection, state: "JobState") -> None:
        self._connection = connection
        self._state = state

    def __repr__(self) -> str:
        return f"<RemoteJob {self.id}: {self._state.kind}, {self.status}>"

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def status(self) -> "Status":
        return self._state.status

    @property
    def state(self) -> "JobState":
        """This is the job as the server last described it, with its `progress`, `warnings` and `error`."""
        return self._state

    @property
    def result(self) -> R | None:
        """A job that has succeeded has a result. So has a batch or a check that ran to its end but failed."""
        # This loads the server's libraries, for which `push` and `pull` should not wait.
        from blockport.service.jobs.kinds.registry import KINDS

        if self._state.result is None:
            return None
        if self._state.kind not in KINDS:
            raise UsageError(
                f"Job {self.id} is of the kind {self._state.kind!r}, which is not installed here. "
                "Install the package that the server has for it, or read the result as JSON."
            )
        return cast(R, self._connection.parse(KINDS[self._state.kind].result, self._state.result))

    def wait(self, timeout: float | None = None, *, progress: Progress | None = None) -> R:
        """Return the result once the job has succeeded, or raise the error with which it ended.

        After `timeout` seconds this raises TimeoutError, and the job goes on.
        """
        self.follow(timeout, progress=progress)
        if self._state.error is not None:
            raise error_of(self._state.error)
        if (result := self.result) is None or self.status == "cancelled":
            raise RemoteError(f"Job {self.id} was cancelled on the server. Retry it, or start it again.", "cancelled")
        return result

    def follow(self, timeout: float | None = None, *, progress: Progress | None = None) -> Self:
        """Wait as `wait` does, but return the job however it has ended."""
        started = time.monotonic()
        while self._state.finished_at is None:
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"Job {self.id} is still {self.status} after {timeout:g} seconds. Wait again.")
            pause = min(_SHORTEST_PAUSE + waited / 20, _LONGEST_PAUSE)
            time.sleep(pause if timeout is None else min(pause, timeout - waited))
            step = self.refresh().state.progress
            if progress and step:
                progress(step.stage, step.done, step.total)
        return self

    def refresh(self) -> Self:
        return self._update("GET", "")

    def cancel(self) -> Self:
        """Stop the job and its children."""
        return self._update("POST", "/cancel")

    def retry(self) -> Self:
        """Queue a failed or cancelled job again, under the same id."""
        return self._update("POST", "/retry")

    def _update(self, method: str, action: str) -> Self:
        self._state = fetch_state(self._connection, method, job_url(self.id) + action)
        return self


def job_url(job_id: str) -> str:
    if not job_id.strip("."):
        raise UsageError(f"{job_id!r} is not the id of a job. `blockport job list` shows the ids.")
    return f"/v1/jobs/{quote(job_id, safe='')}"


def fetch_state(connection: Connection, method: str, url: str, body: object = None) -> "JobState":
    from blockport.service.jobs.engine.schemas import JobState

    return connection.call(JobState, method, url, body)


def start_job(connection: Connection, route: str, **fields: object) -> RemoteJob[Any]:
    """Start a job without the fields that are None. This is safe to repeat, since equal requests share a job."""
    body = {name: value for name, value in fields.items() if value is not None}
    return RemoteJob(connection, fetch_state(connection, "POST", f"/v1/{route}?heartbeat=true", body))
