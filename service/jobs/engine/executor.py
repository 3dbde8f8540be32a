"""The executor runs one job of any kind from its claim to its end."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from blockport.errors import BlockportError, DiskFullError, UnavailableError, UsageError
from blockport.service.infra.errors import WorkerLostError, as_disk_full
from blockport.service.infra.logs import labelled
from blockport.service.jobs.engine.claim import Claim, ClaimLostError
from blockport.service.jobs.engine.run import Run, WorkerContext, WorkerStoppingError
from blockport.service.zoo.maintenance.retention import free_unused

_logger = logging.getLogger(__name__)


class JobExecutor:
    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self._active: Counter[str] = Counter()
        self._changed = threading.Condition()

    @property
    def active(self) -> set[str]:
        """Return the ids of this process's jobs. Each counts from before its claim until after its clean-up."""
        with self._changed:
            return set(self._active)

    def run(self, job_id: str, ticket: str) -> None:
        """Run a job, and raise an exception only if its start or its end could not be recorded."""
        pause = 0.0
        with self._tracked(job_id), labelled(job_id=job_id):
            try:
                if claim := self.context.store.claim(job_id, ticket, self.context.zoo.data.presence.id):
                    with labelled(request_id=claim.request_id):
                        pause = self._run(claim)
            except ClaimLostError:
                _logger.info("The job was cancelled, or has moved to another worker")
                self._free_shards()
            except BlockportError as error:
                _logger.warning("The job's state could not be recorded: %s", error)
                raise
        # A worker whose own disk is full would otherwise be the first to take this job again, and all the others.
        self.context.draining.wait(pause)

    def wait_until(self, condition: Callable[[set[str]], bool], seconds: float) -> bool:
        """Wait until `condition` holds for the ids of the active jobs, and return whether it did so in time."""
        with self._changed:
            return self._changed.wait_for(lambda: condition(self.active), seconds)

    def _run(self, claim: Claim) -> float:
        """Run a claimed job, and return the seconds for which this worker should leave its slot empty."""
        try:
            if self.context.draining.is_set():
                raise WorkerStoppingError
            if (kind := self.context.store.kinds.get(claim.job.kind)) is None:
                raise UsageError(
                    f"This worker knows no job of the kind {claim.job.kind!r}. "
                    "Install the package that adds it on every worker, and retry the job."
                )
            _logger.info("The %s started", claim.job.kind)
            with self.context.zoo.data.staging() as workspace:
                run = Run(claim, workspace, self.context)
                publish = kind.run(run, kind.request.model_validate(claim.job.request))
                problem = self.context.retry_write(lambda: claim.succeed(publish))
        except ClaimLostError:
            raise
        except Exception as error:
            return self._handle_error(claim, as_disk_full(error))
        _logger.info("The job %s", f"failed: {problem.detail}" if problem else "succeeded")
        return 0

    def _handle_error(self, claim: Claim, error: Exception) -> float:
        retry_write, settings, delay = self.context.retry_write, self.context.settings, 0.0
        if isinstance(error, WorkerStoppingError):
            _logger.info("The job goes back in the queue, since this process is stopping")
            retry_write(claim.release)
        elif isinstance(error, WorkerLostError):
            _logger.warning("%s", error)
            retry_write(lambda: claim.crash(str(error)))
        elif isinstance(error, UnavailableError | DiskFullError):
            delay = retry_write(lambda: claim.postpone(error, settings.job_retries, settings.retry_seconds))
            _logger.warning("The job %s: %s", f"will be tried again in {delay:.1f} s" if delay else "failed", error)
        else:
            _logger.warning("The job failed: %s", error, exc_info=not isinstance(error, BlockportError) and error)
            retry_write(lambda: claim.fail(error))
        self._free_shards()
        return 2 * delay if isinstance(error, DiskFullError) else 0

    def _free_shards(self) -> None:
        with suppress(BlockportError, OSError):  # Then the next sweep does it.
            free_unused(self.context.zoo.data)

    @contextmanager
    def _tracked(self, job_id: str) -> Iterator[None]:
        with self._changed:
            self._active[job_id] += 1
        try:
            yield
        finally:
            with self._changed:
                self._active -= Counter([job_id])
                self._changed.notify_all()
