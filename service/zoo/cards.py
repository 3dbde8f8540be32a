"""A model's card is the README.md of its revision."""

from dataclasses import dataclass

from blockport.converters.io.documents import decode_text
from blockport.errors import ConfigError
from blockport.service.storage.blobs import SMALL_FILE_SIZE
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.commits import commit
from blockport.service.zoo.names import CARD, ModelName
from blockport.service.zoo.schemas import Revision


@dataclass(frozen=True)
class Card:
    text: str
    """This is a user's Markdown, and has not been sanitised."""
    decoding_error: str | None = None
    """If this is set, `text` only approximates the file. It may be shown, but must not be offered for editing."""


def read_card(zoo: Zoo, revision: Revision) -> Card:
    """Read the first MiB of a revision's card. The text is empty if the revision has none."""
    blob = zoo.blobs(revision.reference).get(CARD)
    content = b"".join(zoo.data.blobs.read(blob, 0, min(blob.size, SMALL_FILE_SIZE))) if blob else b""
    try:
        return Card(decode_text(content, CARD))
    except ConfigError as error:
        return Card(content.decode(errors="replace"), str(error))


def write_card(zoo: Zoo, model: ModelName, markdown: bytes, parent: str | None = None) -> Revision:
    """Add a revision with this card. If `parent` is given, a card written since that revision is not replaced."""
    with zoo.data.staging() as workspace:
        blob = workspace.stage([markdown])
        return commit(
            zoo, workspace, model, lambda _, files: files | {CARD: blob}, message="Update the card", started_from=parent
        )
