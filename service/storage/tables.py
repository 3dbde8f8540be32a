"""These tables record which blobs are stored, and which parts of a bucket are being written."""

import datetime

from sqlalchemy import BigInteger, String, false
from sqlalchemy.orm import Mapped, mapped_column

from blockport.service.infra.database import Table
from blockport.service.storage.blobs import Blob


class BlobRow(Table):
    __tablename__ = "blobs"

    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    size: Mapped[int] = mapped_column(BigInteger)
    git_sha1: Mapped[str | None] = mapped_column(String(40))
    key: Mapped[str | None] = mapped_column(index=True)
    # `blockport storage check` sets this. The next upload of the same content then replaces the blob.
    damaged: Mapped[bool] = mapped_column(default=False, server_default=false())

    @property
    def content(self) -> Blob:
        return Blob(self.size, self.sha256, self.key)


class AreaRow(Table):
    """An area is a folder of the bucket that one process writes to. `bucket/areas.py` describes its life."""

    __tablename__ = "areas"

    prefix: Mapped[str] = mapped_column(primary_key=True)
    process: Mapped[str]
    # This is None while the area is open. Once it is abandoned, it is cleared repeatedly until this time.
    watch_until: Mapped[datetime.datetime | None]
