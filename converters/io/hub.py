"""Models on a Hugging Face Hub, through `huggingface_hub`, which is imported only when one is named."""

import io
import os
import re
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from blockport.converters.containers.folder import INDEX_FILE, SINGLE_FILE, index_files, is_weight_file
from blockport.converters.containers.safetensors import MAX_HEADER_BYTES, encode_header
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.io.documents import read_document
from blockport.converters.io.files import SourceFile
from blockport.converters.io.hub_requests import hub_requests
from blockport.converters.io.remote import RemoteStream
from blockport.errors import CheckpointError, OutputError, UsageError, require_torch

if TYPE_CHECKING:
    from huggingface_hub import HfApi

SCHEME = "hf://"
Token = str | bool | None
"""None takes the user's own token, from HF_TOKEN or `hf auth login`. False sends none."""

_NAME = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})/?(@(?P<revision>[\w./+-]{1,255}))?", re.ASCII)
_LAYOUTS = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
_FAST_LLM = ("metadata.yaml", "state_dict.safetensors.index.json")
_FAST_LLM_SHARD = re.compile(r"(model|state_dict|rank)_\d+\.safetensors")
_SAFETENSORS_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_PICKLE_SHARD = re.compile(r"pytorch_model-\d+-of-\d+\.bin")
_SIDE_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md", ".yaml", ""}
_BLOCK = 1 << 17


def is_hub_source(source: object) -> bool:
    """A `Path` has only one of the scheme's slashes left."""
    return str(source).startswith(SCHEME.removesuffix("/"))


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str | None = None

    @classmethod
    def parse(cls, source: object) -> Self:
        """From `owner/name[@revision]`, with or without the scheme."""
        match = _NAME.fullmatch(re.sub(r"^hf://?", "", str(source)))
        if not match or ".." in match[0]:
            raise UsageError(
                f"Expected {SCHEME}owner/name or {SCHEME}owner/name@revision, found {str(source)!r:.200}. "
                "Write the name in one of these forms."
            )
        return cls(match["repo"], match["revision"])

    def __str__(self) -> str:
        return f"{SCHEME}{self.repo}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    commit: str


def download(
    source: object,
    folder: Path | None = None,
    *,
    endpoint: str | None = None,
    token: Token = None,
    only: Callable[[str], bool] | None = None,
    headers_only: bool = False,
    arrived: Callable[[str, int], None] | None = None,
) -> Snapshot:
    """Fetch one set of weights and the small files beside it, into `folder` or else the Hub client's cache.

    `only` chooses files by name instead. With `headers_only`, which needs a folder, weight files hold true headers and
    then holes. `arrived` takes the name of each file once it is there, and the number of all files.
    """
    model = HubModel.parse(source)
    with hub_requests(model, CheckpointError):
        from huggingface_hub import HfApi, constants

        api = HfApi(endpoint=endpoint, token=token)
        if constants.HF_HUB_OFFLINE and (folder is None or headers_only):
            return _cached(model)
        info = api.model_info(model.repo, revision=model.revision, token=token)
        commit = info.sha or model.revision or "main"
        names = [sibling.rfilename for sibling in info.siblings or () if _is_plain(sibling.rfilename)]

        def fetch(name: str) -> Path:
            path = api.hf_hub_download(model.repo, name, revision=commit, local_dir=folder, token=token)
            return Path(path).parents[name.count("/")]

        wanted = [name for name in names if only(name)] if only else _needed(model, names, fetch)
        if not wanted:
            raise CheckpointError(
                f"{model}: expected a tokenizer or modelling files there, found none. Name a model that has them."
            )
        for name in wanted:
            # Flat training shards are told apart by their values, which a header does not have.
            if headers_only and folder and is_weight_file(name) and not name.startswith("rank_"):
                _fetch_header(_RemoteFile(api, model, commit, name, token), place := folder, name)
            else:
                place = fetch(name)
            if arrived:
                arrived(name, len(wanted))
        if folder is None and commit != model.revision:
            # Asking by the revision's name records it in the cache, where offline mode looks it up.
            api.hf_hub_download(model.repo, wanted[0], revision=model.revision, token=token)
    return Snapshot(place, commit)


def _cached(model: HubModel) -> Snapshot:
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", *_FAST_LLM, "tokenizer_config.json"):
        if isinstance(path := try_to_load_from_cache(model.repo, name, revision=model.revision), str):
            return Snapshot(Path(path).parent, Path(path).parent.name)
    raise CheckpointError(
        f"{model}: HF_HUB_OFFLINE is set, and this model is not in the cache. Unset it to fetch the model."
    )


def locate(source: str | os.PathLike[str], wanted: Callable[[str], bool]) -> Path:
    """A folder as it is, or one that holds the wanted files of a Hub model."""
    return download(source, only=wanted).folder if is_hub_source(source) else Path(source)


def upload(
    folder: Path,
    destination: object,
    *,
    endpoint: str | None = None,
    token: Token = None,
    private: bool = True,
    message: str = "Upload with blockport",
    before_commit: Callable[[], object] = lambda: None,
    removed: Callable[[list[str]], object] = lambda _: None,
) -> str:
    """Commit a folder to `owner/name[@branch]`, and return the commit's id.

    The model is made if it does not exist, and a public one is refused if `private` is set. Old files that would shadow
    the new weights are removed in the same commit, and `removed` then takes their names.
    """
    model = HubModel.parse(destination)
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = {name: SourceFile.at(path) for name, path in found.items() if not name.startswith((".cache/", ".git/"))}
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
        shadowing = _shadowing(before, files)
        operations: list[Any] = [
            CommitOperationAdd(name, file.open() if file.remote else str(file.path)) for name, file in files.items()
        ]
        api.preupload_lfs_files(model.repo, operations, revision=model.revision, token=token)
        before_commit()
        operations += [CommitOperationDelete(name) for name in shadowing]
        commit = api.create_commit(model.repo, operations, commit_message=message, revision=model.revision, token=token)
    removed(shadowing)
    return str(commit.oid)


def _shadowing(old: Collection[str], new: Collection[str]) -> list[str]:
    """The old files that a loader would take in place of the new weights, or together with them.

    Some loaders go by an index and others take every shard, but all prefer safetensors to pickles. An old report goes
    too, since it would vouch for weights that it never saw.
    """
    if not any(name in new for name in (*_LAYOUTS, *_FAST_LLM)):
        return []
    names, shards = {SINGLE_FILE, INDEX_FILE, REPORT_FILE}, [_SAFETENSORS_SHARD, _FAST_LLM_SHARD]
    if any(map(_FAST_LLM_SHARD.fullmatch, old)):
        names.update(_FAST_LLM)
    if SINGLE_FILE not in new and INDEX_FILE not in new:
        names.update(_LAYOUTS)
        shards.append(_PICKLE_SHARD)
    stale = (name for name in old if name not in new)
    return sorted(name for name in stale if name in names or any(shard.fullmatch(name) for shard in shards))


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    return name.isprintable() and "\\" not in name and all(part and not part.startswith(".") for part in parts)


def _needed(model: HubModel, names: list[str], fetch: Callable[[str], Path]) -> list[str]:
    top = [name for name in names if "/" not in name or name.startswith("additional_chat_templates/")]
    small = [name for name in top if PurePosixPath(name).suffix in _SIDE_SUFFIXES and name not in _LAYOUTS]
    if any(name in top for name in _FAST_LLM):
        return [*small, *(name for name in top if name.endswith(".safetensors"))]
    layout = next((name for name in _LAYOUTS if name in top), None)
    if "config.json" not in top or layout is None:
        found = ", ".join(top[:5]) or "no files"
        raise CheckpointError(
            f"{model}: expected a config.json with safetensors or .bin weights, found {found}. "
            "Name a model or a revision that has them at its top level."
        )
    from blockport.converters.formats.huggingface.reader import check_config

    check_config(fetch("config.json") / "config.json", f"{model}/config.json")
    if is_weight_file(layout):
        return [*small, layout]
    index = fetch(layout) / layout
    return [*small, layout, *index_files(read_document(index).get("weight_map"), index)]


class _RemoteFile:
    """A file on the Hub, of which only the ranges that are read are fetched."""

    def __init__(self, api: "HfApi", model: HubModel, commit: str, name: str, token: Token) -> None:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self.name = f"{model}/{name}"
        self._url = hf_hub_url(model.repo, name, revision=commit, endpoint=api.endpoint)
        self._headers = {**build_hf_headers(token=token), "Accept-Encoding": "identity"}
        self._start, self._data, self.size = self._get(0, 8)

    def _get(self, start: int, count: int) -> tuple[int, bytes, int]:
        from huggingface_hub import get_session
        from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

        headers = {**self._headers, "Range": f"bytes={start}-{start + count - 1}"}
        response = get_session().get(self._url, headers=headers)
        hf_raise_for_status(response)
        if response.status_code != 206:
            return 0, response.content, len(response.content)
        return start, response.content, int(response.headers["Content-Range"].rpartition("/")[2])

    def read(self, offset: int, into: memoryview) -> None:
        while into:
            if not self._start <= offset <= self._start + len(self._data) - len(into):
                self._start, self._data, _ = self._get(offset, len(into))
            if not (data := self._data[offset - self._start :][: len(into)]):
                raise EOFError(f"{self.name} ends at byte {offset:,} of {self.size:,}")
            into[: len(data)] = data
            offset, into = offset + len(data), into[len(data) :]


def _fetch_header(remote: _RemoteFile, folder: Path, name: str) -> None:
    size, ranges = remote.size, RemoteStream(remote)
    if name.endswith(".safetensors"):
        header = ranges.read(8) or b""
        length = struct.unpack("<Q", header)[0] if len(header) == 8 else 0
        header += (ranges.read(length) or b"") if length <= MAX_HEADER_BYTES else b""
    else:
        require_torch(f"Reading {remote.name}")
        from blockport.converters.containers.torch_files import outline_pickle

        tensors = outline_pickle(io.BufferedReader(ranges, _BLOCK), remote.name)
        header = encode_header(tensors, {})
        size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
    with (folder / name).open("wb") as stream:
        stream.write(header)
        stream.truncate(size)
