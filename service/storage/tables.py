"""The table of a bucket's areas."""

import datetime

from sqlalchemy.orm import Mapped, mapped_column

from blockport.service.infra.database import Table


class AreaRow(Table):
    __tablename__ = "areas"

    prefix: Mapped[str] = mapped_column(primary_key=True)
    process: Mapped[str]
    # None while it is open.
    watch_until: Mapped[datetime.datetime | None]
