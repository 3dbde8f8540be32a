"""The rest of the service uses storage through this interface, which a data directory and a fleet both implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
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
        """Open a temporary workspace for reading stored files."""
        return open_workspace(self.scratch, self.blobs)

    def staging(self) -> AbstractContextManager[Workspace]:
        """Open a workspace in which blobs can be staged. Those that the catalogue has not taken are deleted with it."""
        return self.workspace()

    def freeing_space(self) -> AbstractContextManager[None]:
        """Within this block, the database can be written even if it shares a full disk with the store."""
        return nullcontext()

    def free_space(self) -> int | None:
        """Return the bytes that the store can still take, or None if it knows no bound."""
        return None

    @abstractmethod
    def adopt(self, session: Session, blobs: Collection[StagedBlob], replaced: Collection[Blob]) -> None:
        """Keep the staged blobs whose rows the session has just written. `replaced` lists damaged copies to drop."""

    @abstractmethod
    def discarding(self) -> AbstractContextManager[Discard]:
        """Yield a function that takes blobs whose rows were just deleted. Their space is freed as the block ends."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what dead processes have left."""

    @abstractmethod
    def probe(self) -> None:
        """Raise UnavailableError unless the store can be used."""
