"""One loop watches the database for all event streams, so that a stream costs nothing until its job changes."""

import asyncio
import contextvars
from collections.abc import Collection

import anyio
from sqlalchemy import Text, cast, func, select

from blockport.service.access.tables import TokenRow
from blockport.service.infra.database import Database, batches
from blockport.service.infra.presence import ProcessRow, alive
from blockport.service.jobs.engine.tables import JobRow

_POLL_SECONDS = 0.2
_COLUMNS = (JobRow.status, JobRow.attempt, JobRow.turn, JobRow.worker, JobRow.setback, cast(JobRow.progress, Text))

Stamp = tuple[object, ...]
"""A job's stamp changes whenever its description may have, or anyone's right to see it."""


class Watch:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[asyncio.Future[Stamp], tuple[str, Stamp]] = {}
        self._polling: asyncio.Task[None] | None = None

    async def changed(self, job_id: str, seen: Stamp) -> Stamp:
        """Wait until the job's stamp is not `seen`, and return the new one."""
        change = asyncio.Future[Stamp]()
        self._waiting[change] = job_id, seen
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(), context=contextvars.Context())
        try:
            return await change
        finally:
            del self._waiting[change]

    async def _poll(self) -> None:
        while self._waiting:
            await asyncio.sleep(_POLL_SECONDS)
            waiting = dict(self._waiting)
            try:
                stamps = await anyio.to_thread.run_sync(self._stamps, {job_id for job_id, _ in waiting.values()})
            except Exception as error:  # Each stream then reads its job, and meets the error itself if it lasts.
                stamps = {job_id: (error,) for job_id, _ in waiting.values()}
            for change, (job_id, seen) in waiting.items():
                if (stamp := stamps.get(job_id, ())) != seen and not change.done():
                    change.set_result(stamp)

    def _stamps(self, job_ids: Collection[str]) -> dict[str, Stamp]:
        with self._database.read() as session:
            served = frozenset(session.scalars(alive(session).with_only_columns(ProcessRow.role)))
            # The first token closes an open server. Any later one changes nobody's rights until it is revoked.
            tokens = tuple(session.execute(select(func.count() > 0, func.count(TokenRow.revoked_at))).one())
            return {
                row[0]: (served, tokens, *row)
                for batch in batches(job_ids)
                for row in session.execute(select(JobRow.id, *_COLUMNS).where(JobRow.id.in_(batch))).all()
            }
