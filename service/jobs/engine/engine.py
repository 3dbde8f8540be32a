"""The engine starts and stops jobs, and sees to it that none is lost between the table, the queue and the workers."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from blockport.service.access.caller import Caller
from blockport.service.infra.logs import labelled
from blockport.service.infra.periodic import repeating
from blockport.service.jobs.engine.executor import JobExecutor
from blockport.service.jobs.engine.kind import JobKind, R
from blockport.service.jobs.engine.queue import JobQueue, open_queue
from blockport.service.jobs.engine.schemas import JobState, Queue
from blockport.service.jobs.engine.store import JobStore
from blockport.service.storage.base import Storage
from blockport.service.zoo.maintenance.retention import free_unused

_logger = logging.getLogger(__name__)
_CLEANUP_SECONDS = 10
_CHECKED_AT_ONCE = 500
"""Only this many jobs at the front of the queue are checked for lost tickets. The others are as they move up."""


class Engine:
    def __init__(self, executor: JobExecutor, queue: JobQueue, drain_seconds: float, hurry: threading.Event) -> None:
        self._executor = executor
        self._queue = queue
        self._drainer = threading.Thread(target=self._drain, args=(drain_seconds, hurry), name="drain")

    @property
    def store(self) -> JobStore:
        return self._executor.context.store

    @property
    def _data(self) -> Storage:
        return self._executor.context.zoo.data

    def submit(self, caller: Caller, kind: JobKind[R], request: R) -> JobState:
        context = self._executor.context
        submission = kind.plan(context.zoo, context.settings, caller, request)
        return self._enqueue(self.store.create(caller, kind, submission))

    def retry(self, caller: Caller, job_id: str) -> JobState:
        return self._enqueue(self.store.retry(caller, job_id))

    def cancel(self, caller: Caller, job_id: str) -> JobState:
        """Cancel a job. Its process and files are gone on return if it ran here, and within a second otherwise."""
        # The queue need not be told: a run watches the job's row, and one that has yet to start finds nothing to do.
        before = self.store.running()
        job = self.store.cancel(caller, job_id)
        ended = {each[0] for each in before} - {each[0] for each in self.store.running()}
        self._executor.wait_until(ended.isdisjoint, _CLEANUP_SECONDS)
        free_unused(self._data)
        return job

    def _enqueue(self, job: JobState) -> JobState:
        with labelled(job_id=job.id):
            _logger.info("The %s is %s", job.kind, job.status)
            try:
                for ticket in self.store.queued(job_id=job.id):
                    self._queue.put(ticket)
            except Exception as error:  # The job has been recorded, so `recover_lost_jobs` will queue it.
                _logger.warning("The job could not be queued yet: %s", error)
        return job

    def recover_lost_jobs(self) -> None:
        """Queue again the jobs that nobody is going to finish. Several processes may do this at once."""
        if self._executor.context.draining.is_set():
            return
        presence, running = self._data.presence, self.store.running()
        # This set is read after the rows, so it has each of those jobs that this process has claimed.
        active = self._executor.active
        for job_id, run, worker in running:
            if worker == presence.id and job_id not in active:  # The database was down when the run ended.
                self._take_back(job_id, run, None)
        if not presence.takes_a_turn():
            return
        holders = self._queue.holders()
        with self._data.database.read() as session:
            dead = presence.dead_among(session, holders | {worker for _, _, worker in running})
        for job_id, run, worker in running:
            if worker in dead:
                self._take_back(
                    job_id,
                    run,
                    f"Its worker, {worker or 'the server'}, died or stopped answering. Look in its log for the cause.",
                )
        self._queue.take_back_from([holder for holder in holders if holder in dead])
        for ticket, used in self._queue.undelivered(self.store.queued(limit=_CHECKED_AT_ONCE)):
            if fresh := self.store.renew(ticket) if used else ticket:
                self._queue.put(fresh)

    def _take_back(self, job_id: str, run: str | None, crash: str | None) -> None:
        if ticket := self.store.take_back(job_id, run, crash):
            with labelled(job_id=job_id):
                _logger.warning("The job goes back in the queue. %s", crash or "Its end could not be recorded.")
            self._queue.put(ticket)

    def begin_draining(self) -> None:
        """Start no more jobs. Those that have not ended in time, or by `hurry`, go back in the queue."""
        if self._drainer.ident is None:
            self._drainer.start()

    def finish_draining(self) -> None:
        self.begin_draining()
        self._drainer.join()

    def _drain(self, seconds: float, hurry: threading.Event) -> None:
        context = self._executor.context

        def stop_in_time() -> None:
            hurry.wait(seconds)
            context.stopping.set()

        if busy := len(self._executor.active):
            _logger.info("Waiting up to %g s for %d running jobs", 0 if hurry.is_set() else seconds, busy)
        context.draining.set()
        threading.Thread(target=stop_in_time, daemon=True).start()
        try:
            self._queue.close(seconds + _CLEANUP_SECONDS if busy else 0)
        finally:
            context.stopping.set()
            self._executor.wait_until(lambda active: not active, _CLEANUP_SECONDS)


@contextmanager
def start_engine(
    executor: JobExecutor, slots: Mapping[Queue, int], drain_seconds: float, hurry: threading.Event
) -> Iterator[Engine]:
    data = executor.context.zoo.data
    with open_queue(data.database, data.presence, slots, executor.run) as queue:
        engine = Engine(executor, queue, drain_seconds, hurry)
        try:
            engine.recover_lost_jobs()
            with repeating(engine.recover_lost_jobs, data.presence.beat_seconds, "look for lost jobs"):
                yield engine
        finally:
            engine.finish_draining()
