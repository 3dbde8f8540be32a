"""This module lists, downloads and uploads the files of a model on a Hugging Face Hub, whatever they hold.

It imports `huggingface_hub` only once a model is named, since that takes long.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from blockport.converters.io.hub_requests import hub_requests
from blockport.converters.io.litter import is_litter
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, OutputError, UsageError

SCHEME = "hf://"
Token = str | bool | None
"""None takes the user's own token, from HF_TOKEN or `hf auth login`. False sends none."""

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)(?P<folder>(/\w[\w.+=, -]{0,254}){0,16})/?"
    r"(@(?P<revision>[\w./+-]{1,255}))?",
    re.ASCII,
)
_MOST_SLASHES = 4
"""A revision with more slashes than this is not looked for where a subfolder may follow it."""


def is_hub_source(source: object) -> bool:
    """One slash is enough, since a `Path` made from the name keeps only one of the two."""
    return not isinstance(source, Source) and str(source).startswith(SCHEME.removesuffix("/"))


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str | None = None
    folder: str = ""
    """The model lies in this subfolder of the repository, or else at its top level."""

    @classmethod
    def parse(cls, source: object) -> Self:
        """Read `[owner/]name[/subfolder][@revision]`, with or without the scheme."""
        match = _NAME.fullmatch(re.sub(r"^hf://?", "", str(source)))
        if not match or ".." in match[0]:
            raise UsageError(
                f"Expected {SCHEME}owner/name, {SCHEME}owner/name/subfolder or {SCHEME}name, each with an optional "
                f"@revision, found {str(source)!r:.200}. Write the name in one of these forms."
            )
        return cls(match["repo"], match["revision"], match["folder"].removeprefix("/"))

    @classmethod
    def parse_destination(cls, destination: object) -> Self:
        """Read `owner/name[@branch]`. An upload fills a whole repository, whose owner must be stated."""
        model = cls.parse(destination)
        if model.folder or "/" not in model.repo:
            raise UsageError(
                f"Expected {SCHEME}owner/name or {SCHEME}owner/name@branch as a destination, found {model}. "
                "Name an owner, and no subfolder."
            )
        return model

    def __str__(self) -> str:
        return f"{SCHEME}{self.repo}/{self.folder}".rstrip("/") + (f"@{self.revision}" if self.revision else "")

    def path(self, name: str) -> str:
        """Return the path in the repository of a file of the model."""
        return f"{self.folder}/{name}".removeprefix("/")

    def readings(self) -> Iterator[Self]:
        """Yield what the name may mean. The Hub's tools write `@revision/subfolder`, but a branch can have slashes."""
        yield self
        parts = [] if self.folder else (self.revision or "").strip("/").split("/")
        for count in reversed(range(1, min(len(parts), _MOST_SLASHES + 2))):
            if _is_plain(folder := "/".join(parts[count:])):
                yield replace(self, revision="/".join(parts[:count]), folder=folder)

    def cached(self, names: Collection[str]) -> Path:
        """Return the model's folder in the Hub client's cache, which is found through any one of these files."""
        with hub_requests(self, CheckpointError):
            from huggingface_hub import try_to_load_from_cache

            for model, name in product(self.readings(), names):
                with suppress(IsADirectoryError):  # This is only the start of a branch's name.
                    path = try_to_load_from_cache(model.repo, model.path(name), revision=model.revision)
                    if isinstance(path, str):
                        return Path(path).parent
        raise CheckpointError(
            f"{self}: HF_HUB_OFFLINE is set, and this model is not in the cache. Unset it to fetch the model."
        )


class HubCommit:
    """This fixes the commit at which a model stands now, so that all the files that are fetched belong together."""

    def __init__(self, model: HubModel, endpoint: str | None = None, token: Token = None) -> None:
        from huggingface_hub import HfApi

        self._api, self._token = HfApi(endpoint=endpoint, token=token), token
        with hub_requests(model, CheckpointError):
            self.model, info = self._look_up(model)
        self.id: str = info.sha or self.model.revision or "main"
        paths, prefix = (sibling.rfilename for sibling in info.siblings or ()), self.model.path("")
        self.names: list[str] = [
            path.removeprefix(prefix) for path in paths if _is_plain(path) and path.startswith(prefix)
        ]
        """These are the files in the model's folder, by their paths from there."""

    def _look_up(self, named: HubModel) -> tuple[HubModel, Any]:
        """Return the first reading of the name whose revision the Hub has, and what it says of that."""
        from huggingface_hub.errors import HfHubHTTPError

        *others, last = named.readings()
        for model in others:
            try:
                return model, self._api.model_info(model.repo, revision=model.revision, token=self._token)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
        return last, self._api.model_info(last.repo, revision=last.revision, token=self._token)

    def fetch(self, name: str, folder: Path | None) -> Path:
        """Download a file into `folder`, or else into the Hub client's cache, and return its path."""
        with hub_requests(self.model, CheckpointError):
            repo, path = self.model.repo, self.model.path(name)
            return Path(self._api.hf_hub_download(repo, path, revision=self.id, local_dir=folder, token=self._token))

    def remember(self, name: str) -> None:
        """Ask for a cached file by the revision's name, which records that name where offline mode looks it up."""
        if self.id != self.model.revision:
            with hub_requests(self.model, CheckpointError):
                self._api.hf_hub_download(
                    self.model.repo, self.model.path(name), revision=self.model.revision, token=self._token
                )

    def remote(self, name: str) -> "HubFile":
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.model.repo, self.model.path(name), revision=self.id, endpoint=self._api.endpoint)
        return HubFile(self.model, url, self._token)


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    if parts[-1] == ".metadata":  # It is the one hidden file that a checkpoint needs.
        parts.pop()
    return name.isprintable() and "\\" not in name and all(part and not part.startswith(".") for part in parts)


@dataclass(eq=False)
class HubFile:
    """Only the ranges of this file that are read are fetched. The first and last answers are kept for rereading."""

    model: HubModel
    url: str
    token: Token = field(repr=False)

    def __post_init__(self) -> None:
        self._first, self.size = self._get(0, 8)
        self._last = self._first

    def _get(self, start: int, count: int) -> tuple[tuple[int, bytes], int]:
        """Return where the answer starts and its bytes, and the file's size. A server may send the whole file."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{start + count - 1}"}
        with hub_requests(self.model, CheckpointError):
            response = get_session().get(self.url, headers=build_hf_headers(token=self.token) | headers)
            hf_raise_for_status(response)
            if response.status_code != 206:
                return (0, response.content), len(response.content)
            return (start, response.content), int(response.headers["Content-Range"].rpartition("/")[2])

    def read(self, offset: int, into: memoryview) -> None:
        while into:
            start, held = self._first if offset + len(into) <= len(self._first[1]) else self._last
            if not start <= offset <= start + len(held) - len(into):
                start, held = self._last = self._get(offset, len(into))[0]
            if not (data := held[offset - start : offset - start + len(into)]):
                raise CheckpointError(
                    f"{self.model}: the Hub ended a file at byte {offset:,} of {self.size:,}. Try again later."
                )
            into[: len(data)] = data
            offset, into = offset + len(data), into[len(data) :]


def upload(
    folder: Source,
    destination: object,
    superseded: Callable[[Collection[str], Collection[str]], list[str]],
    *,
    endpoint: str | None = None,
    token: Token = None,
    private: bool = True,
    message: str = "Upload with blockport",
    before_commit: Callable[[], object] = lambda: None,
) -> tuple[str, list[str]]:
    """Commit a folder to `owner/name[@branch]`, and return the commit's id and the names of the files it removed.

    The model is made if it does not exist, and a public one is refused if `private` is set. `superseded` takes the
    names of the old files and of the new ones, and chooses the old ones to remove.
    """
    model = HubModel.parse_destination(destination)
    files = {name: each.file() for name, each in folder.walk() if not is_litter(name)}
    with hub_requests(model, OutputError):
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api = HfApi(endpoint=endpoint, token=token)
        api.create_repo(model.repo, private=private, exist_ok=True, token=token)
        # The Hub ignores `private` for a model that exists.
        if private and api.model_info(model.repo, token=token).private is False:
            raise UsageError(
                f"{model} is public, and this export is private, so nothing was sent. Make the model private on the "
                "Hub, choose another name, or set `private` to false to publish the files."
            )
        if model.revision not in (None, "main"):
            api.create_branch(model.repo, branch=str(model.revision), exist_ok=True, token=token)
        before = [each.rfilename for each in api.model_info(model.repo, revision=model.revision).siblings or ()]
        removed = superseded(before, files)
        operations: list[Any] = [CommitOperationAdd(name, file.path or file.open()) for name, file in files.items()]
        api.preupload_lfs_files(model.repo, operations, revision=model.revision, token=token)
        before_commit()
        operations += [CommitOperationDelete(name) for name in removed]
        commit = api.create_commit(model.repo, operations, commit_message=message, revision=model.revision, token=token)
    return str(commit.oid), removed
