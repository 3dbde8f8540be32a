"""This module parses and checks the names of models, of revisions and of the files in a revision."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from blockport.converters.io.litter import is_litter
from blockport.errors import UsageError
from blockport.service.infra.errors import UploadError
from blockport.service.infra.names import NAME, NAME_RULE

MAIN = "main"
CARD = "README.md"
REVISION_ID = re.compile("[0-9a-f]{40}")
SHORT_REVISION_ID = re.compile("[0-9a-f]{7,39}")


@dataclass(frozen=True)
class ModelName:
    owner: str
    name: str

    def __post_init__(self) -> None:
        if not (NAME.fullmatch(self.owner) and NAME.fullmatch(self.name)):
            raise UsageError(f"{str(self)!r} is not a model name. Give the owner and the name each {NAME_RULE}.")

    @classmethod
    def parse(cls, text: str) -> Self:
        owner, slash, name = text.partition("/")
        if not slash:
            raise UsageError(f"{text!r} is not a model name. Write it as `owner/name`.")
        return cls(owner, name)

    @property
    def key(self) -> str:
        """Names that differ only by case are the same model."""
        return str(self).lower()

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}"


def name_from_path(path: str, suffix: str = "") -> str:
    """`run/export/100` becomes `run.export.100`. If more than the slashes has to change, a hash keeps names apart."""
    name = path.replace("/", ".")
    if NAME.fullmatch(name + suffix):
        return name + suffix
    digest = hashlib.sha256(path.encode(errors="backslashreplace")).hexdigest()[:10]
    words = "-".join(re.findall(r"\w+", name, re.ASCII))[len(suffix) - 85 :].lstrip("-")
    return f"{words}-{digest}{suffix}".lstrip("-")


def parse_reference(text: str) -> tuple[ModelName, str]:
    """Split `owner/name[@revision]`."""
    model, at, revision = text.partition("@")
    if at and not NAME.fullmatch(revision):
        raise UsageError(f"{text!r} names no revision. After `@`, write a revision id or a tag.")
    return ModelName.parse(model), revision or MAIN


def clean_path(name: str) -> str | None:
    """Return an uploaded file's path with `/` between its parts, or None for litter from git or an operating system."""
    path = name.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if re.match(r"/|[A-Za-z]:", path) or ".." in parts:
        raise UploadError(f"The file name {name!r} leads out of the checkpoint's folder. Use relative names.")
    if not parts or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path):
        raise UploadError(f"The file name {name!r} is empty, has control characters, or is not UTF-8. Rename the file.")
    if len(path.encode()) > 512 or any(len(part.encode()) > 255 for part in parts):
        raise UploadError(f"The file name {name[:80]!r}... is over 512 bytes long, or has a part over 255. Shorten it.")
    path = "/".join(parts)
    return None if is_litter(path, caches=False) else path
