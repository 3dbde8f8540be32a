"""The executor runs one job of any kind from its claim to its end."""

import logging
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from blockport.errors import BlockportError, DiskFullError, UnavailableError, UsageError
from blockport.service.infra.errors import WorkerLostError, as_disk_full
from blockport.service.infra.logs import labelled
from blockport.service.jobs.engine.claim import Claim, ClaimLostError
from blockport.service.jobs.engine.rows import Ticket
from blockport.service.jobs.engine.run import Run, WorkerContext, WorkerStoppingError
from blockport.service.zoo.maintenance.retention import free_unused

_logger = logging.getLogger(__name__)
_LONGEST_DELAY = 300

Enqueue = Callable[[Ticket, float], None]
"""This function queues a ticket after a delay, which is in seconds."""


@dataclass(frozen=True)
class BackOff:
    retries: int
    first_seconds: float

    def delay(self, faults: int) -> float:
        """Return the seconds to wait. They are jittered, so that the jobs of one outage do not all return at once."""
        return min(self.first_seconds * 2.0 ** min(faults, 32), _LONGEST_DELAY) * random.uniform(0.75, 1.25)


class JobExecutor:
    def __init__(self, context: WorkerContext, back_off: BackOff) -> None:
        self.context = context
        self._back_off = back_off
        self._active: Counter[str] = Counter()
        self._changed = threading.Condition()

    @property
    def active(self) -> set[str]:
        """Return the ids of this process's jobs. Each counts from before its claim until after its clean-up."""
        with self._changed:
            return set(self._active)

    def run(self, job_id: str, attempt: int, turn: int, enqueue: Enqueue) -> None:
        """Run a job. If its outcome cannot be recorded, `Engine.recover_lost_jobs` finds it later."""
        pause = 0.0
        with self._tracked(job_id), labelled(job_id=job_id):
            try:
                if claim := self.context.store.claim(job_id, attempt, turn, self.context.zoo.data.presence.id):
                    with labelled(request_id=claim.request_id):
                        pause = self._run(claim, enqueue)
            except ClaimLostError:
                _logger.info("The job was cancelled, or has moved to another worker")
                self._free_shards()
            except BlockportError as error:
                _logger.warning("The job's state could not be recorded: %s", error)
        # A worker whose own disk is full would otherwise be the first to take this job again, and all the others.
        self.context.draining.wait(pause)

    def wait_until(self, condition: Callable[[set[str]], bool], seconds: float) -> bool:
        """Wait until `condition` holds for the ids of the active jobs, and return whether it did so in time."""
        with self._changed:
            return self._changed.wait_for(lambda: condition(self.active), seconds)

    def _run(self, claim: Claim, enqueue: Enqueue) -> float:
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
                run = Run(claim, workspace, self.context, lambda ticket: enqueue(ticket, 0))
                publish = kind.run(run, kind.request.model_validate(claim.job.request))
                problem = self.context.retry_write(lambda: claim.succeed(publish))
        except ClaimLostError:
            raise
        except Exception as error:
            return self._handle_error(claim, as_disk_full(error), enqueue)
        _logger.info("The job %s", f"failed: {problem.detail}" if problem else "succeeded")
        return 0

    def _handle_error(self, claim: Claim, error: Exception, enqueue: Enqueue) -> float:
        retry_write, ticket, delay = self.context.retry_write, None, 0.0
        if isinstance(error, WorkerStoppingError):
            _logger.info("The job goes back in the queue, since this process is stopping")
            ticket = retry_write(claim.release)
        elif isinstance(error, WorkerLostError):
            _logger.warning("%s", error)
            ticket = retry_write(lambda: claim.crash(str(error)))
        elif isinstance(error, UnavailableError | DiskFullError):
            ticket, faults = retry_write(lambda: claim.postpone(error, self._back_off.retries))
            delay = self._back_off.delay(faults)
            _logger.warning("The job %s: %s", f"will be tried again in {delay:.1f} s" if ticket else "failed", error)
        else:
            _logger.warning("The job failed: %s", error, exc_info=not isinstance(error, BlockportError) and error)
            retry_write(lambda: claim.fail(error))
        if ticket is None:
            self._free_shards()
        else:
            enqueue(ticket, delay)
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
