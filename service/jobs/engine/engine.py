"""The engine starts and stops jobs, and takes back those of workers that have died."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from blockport.service.access.caller import Caller
from blockport.service.infra.logs import labelled
from blockport.service.infra.periodic import repeating
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine import queue
from blockport.service.jobs.engine.executor import JobExecutor
from blockport.service.jobs.engine.kind import JobKind, R
from blockport.service.jobs.engine.schemas import JobState, Queue
from blockport.service.jobs.engine.store import JobStore
from blockport.service.storage.base import Storage
from blockport.service.zoo.maintenance.retention import free_unused

_logger = logging.getLogger(__name__)
_CLEANUP_SECONDS = 10


class Engine:
    def __init__(self, executor: JobExecutor, drain_seconds: float, hurry: threading.Event) -> None:
        self._executor = executor
        self._drainer = threading.Thread(target=self._drain, args=(drain_seconds, hurry), name="drain")

    @property
    def store(self) -> JobStore:
        return self._executor.context.store

    @property
    def settings(self) -> Settings:
        return self._executor.context.settings

    @property
    def _data(self) -> Storage:
        return self._executor.context.zoo.data

    def submit(self, caller: Caller, kind: JobKind[R], request: R) -> JobState:
        context = self._executor.context
        submission = kind.plan(context.zoo, context.settings, caller, request)
        return self._announce(self.store.create(caller, kind, submission))

    def retry(self, caller: Caller, job_id: str) -> JobState:
        return self._announce(self.store.retry(caller, job_id))

    def cancel(self, caller: Caller, job_id: str) -> JobState:
        """Cancel a job. Its process and files are gone on return if it ran here, and within a second otherwise."""
        queued, running = self.store.tickets("queued", job_id), self.store.tickets("running", job_id)
        with self._data.freeing_space():  # A job's inputs cannot be deleted until it has ended.
            job = self.store.cancel(caller, job_id)
            queue.withdraw(queued.values())
            # DBOS cannot interrupt a run, so each run watches its job's row.
            self._executor.wait_until(lambda active: active.isdisjoint([*queued, *running]), _CLEANUP_SECONDS)
            free_unused(self._data)
        return job

    def _announce(self, job: JobState) -> JobState:
        with labelled(job_id=job.id):
            _logger.info("The %s is %s", job.kind, job.status)
        queue.wake(job.queue)
        return job

    def adopt_queued_jobs(self) -> None:
        """Give a ticket to each queued job that came without one, from an older release or from `storage move`."""
        if missing := set(self.store.tickets("queued").values()) - queue.live_tickets():
            self.store.replace_tickets(missing)

    def recover_from_dead_workers(self) -> None:
        """Take back the jobs and tickets of processes whose heartbeats have stopped. Many may do this at once."""
        presence = self._data.presence
        if self._executor.context.draining.is_set() or not presence.takes_a_turn():
            return
        running, holders = self.store.running(), queue.holders()
        with self._data.database.read() as session:
            dead = presence.dead_among(session, holders | {worker for _, worker in running})
        for job_id, worker in running:
            reason = f"Its worker, {worker or 'the server'}, died or stopped answering. Look in its log for the cause."
            if worker in dead and self.store.take_back(job_id, worker, reason):
                with labelled(job_id=job_id):
                    _logger.warning("The job was interrupted. %s", reason)
        queue.take_back_from([holder for holder in holders if holder in dead])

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
            queue.close(seconds + _CLEANUP_SECONDS if busy else 0)
        finally:
            context.stopping.set()
            self._executor.wait_until(lambda active: not active, _CLEANUP_SECONDS)


@contextmanager
def start_engine(
    executor: JobExecutor, slots: Mapping[Queue, int], drain_seconds: float, hurry: threading.Event
) -> Iterator[Engine]:
    data = executor.context.zoo.data
    with queue.open_queue(data.database, data.presence, slots, executor.run):
        engine = Engine(executor, drain_seconds, hurry)
        try:
            engine.recover_from_dead_workers()
            engine.adopt_queued_jobs()
            with repeating(engine.recover_from_dead_workers, data.presence.beat_seconds, "look for lost jobs"):
                yield engine
        finally:
            engine.finish_draining()
