"""What the rest of the service asks of its storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.orm import Session

from blockport.service.infra.database import Database
from blockport.service.infra.presence import Presence
from blockport.service.storage.blobs import Blob, BlobStore, PartStore, StagedBlob
from blockport.service.storage.workspace import Workspace, open_workspace

Discard = Callable[[Session, Collection[Blob]], None]


@dataclass(frozen=True)
class Storage(ABC):
    database: Database
    blobs: BlobStore
    parts: PartStore
    scratch: Path
    presence: Presence

    def workspace(self) -> AbstractContextManager[Workspace]:
        """For reading."""
        return open_workspace(self.scratch, self.blobs)

    def staging(self) -> AbstractContextManager[Workspace]:
        """A workspace in which blobs can be staged. Those that the catalogue has not taken end with it."""
        return self.workspace()

    @abstractmethod
    def adopt(self, session: Session, blobs: Collection[StagedBlob], replaced: Collection[Blob]) -> None:
        """Keep these for the rows that the session has just written. Some take the places of damaged ones."""

    @abstractmethod
    def discarding(self) -> AbstractContextManager[Discard]:
        """Gives a function for blobs whose rows a session has just deleted. Their space is freed as the block ends."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what dead processes have left."""

    @abstractmethod
    def probe(self) -> None:
        """Raises UnavailableError unless the store can be used."""
