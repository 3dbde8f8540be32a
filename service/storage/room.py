"""An output is held to the room that is left for it. Job processes use this module, so it imports no database."""

from dataclasses import dataclass

from blockport.converters.core import display
from blockport.errors import DiskFullError
from blockport.service.infra.errors import QuotaError


@dataclass(frozen=True)
class Room:
    """This says in bytes what an owner has stored and may store, and what the disk has free. None sets no bound."""

    owner: str = ""
    used: int = 0
    quota: int | None = None
    free: int | None = None

    def require(self, size: int, written: int = 0) -> None:
        """Refuse `size` more bytes that cannot fit. Of those, `written` are on the disk already."""
        if size and self.quota is not None and self.used + size > self.quota:
            raise QuotaError(
                f"{self.owner} stores {display.size(self.used)} of its quota of {display.size(self.quota)}, so it has "
                f"no room for {display.size(size)} more. "
                "Delete revisions, or ask the server's operator to raise BLOCKPORT_QUOTAS."
            )
        if self.free is not None and size - written > self.free:
            raise DiskFullError(
                f"The server's disk is too full for an output of {display.size(size)}. "
                "Free some space there, and try again."
            )
