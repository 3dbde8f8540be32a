"""A model's card is the README.md of its revision."""

from blockport.service.storage.blobs import SMALL_FILE_SIZE
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.commits import commit
from blockport.service.zoo.names import CARD, ModelName
from blockport.service.zoo.schemas import Revision


def read_card(zoo: Zoo, revision: Revision) -> str | None:
    """Markdown from a user, not yet sanitised. A very long one is cut."""
    if blob := zoo.blobs(revision.reference).get(CARD):
        content = b"".join(zoo.data.blobs.read(blob, 0, min(blob.size, SMALL_FILE_SIZE)))
        return content.decode("utf-8-sig", errors="replace")
    return None


def write_card(zoo: Zoo, model: ModelName, markdown: bytes, parent: str | None = None) -> Revision:
    """`parent` is the id of the revision whose card was edited. Without it, any card is replaced."""
    with zoo.data.staging() as workspace:
        blob = workspace.stage([markdown])
        return commit(
            zoo, workspace, model, lambda _, files: files | {CARD: blob}, message="Update the card", started_from=parent
        )
