"""A conversion, an edit or an import records each file that it has finished, so that any worker can resume it."""

import logging

from sqlalchemy import select

from blockport.service.jobs.engine.run import Run
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.tables import ShardRow


def finished_shards(run: Run, recipe: str) -> dict[str, Blob]:
    """Return the shards of this job's earlier runs, unless the source or blockport's version has changed since."""
    with run.zoo.data.database.read() as session:
        rows = session.scalars(select(ShardRow).filter_by(job_id=run.job.id, recipe=recipe))
        shards = {row.path: row.blob.content for row in rows}
    if shards:
        logging.getLogger(__name__).info("The job resumes after %d finished shards", len(shards))
    return shards


def keep_shard(run: Run, recipe: str, path: str, blob: StagedBlob) -> Blob:
    """Record a finished shard, and return its blob in the store, which may have had the same content already."""

    def record() -> Blob:
        with run.claim.edit() as (session, row):
            row.faults = 0  # Only faults with no progress between them add up to a failure.
            stored = retention.store(session, run.zoo.data, [blob])
            session.merge(ShardRow(job_id=run.job.id, path=path, recipe=recipe, sha256=blob.sha256))
        return stored[blob.sha256]

    return run.context.retry_write(record)
