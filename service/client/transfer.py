"""This module pushes and pulls folders. Only what the other side lacks is sent, and every file's hash is checked."""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from blockport.converters.core.options import Progress, ReadOptions, read_options
from blockport.converters.io.disk import sync
from blockport.converters.io.litter import is_litter
from blockport.converters.io.source import LocalSource
from blockport.converters.tensors.stream import usable_cores
from blockport.errors import CheckpointError, OutputError, RemoteError, UsageError
from blockport.service.client.connection import Connection, TransferError
from blockport.service.storage.blobs import BLOCK_SIZE, gather
from blockport.service.storage.hashing import write_hashed
from blockport.service.zoo.names import CARD, REVISION_ID, ModelName, clean_path
from blockport.service.zoo.schemas import MAX_MESSAGE, CommitRequest, Content, File, MissingFile, MissingPart, Revision

_THREADS = 4
_FIRST_WAVE = 32 * 2**20
_UNFINISHED = ".blockport-pull"


@dataclass(frozen=True)
class Transfer:
    revision: Revision
    moved: int
    """This many bytes crossed the network."""
    kept_card: bool = False
    """This is true if a pushed revision kept the model's card in place of one from the folder."""
    replaced: tuple[str, ...] = ()
    """A pull replaced these files, because they differed from the revision's."""
    others: tuple[str, ...] = ()
    """The folder of a pull also holds these entries. Old weights among them may be loaded in place of the new ones."""


class _Meter:
    """A meter counts the bytes of all threads in one stage, and stops the threads when the stage is abandoned."""

    def __init__(self, progress: Progress | None, stage: str, total: int) -> None:
        self.done = self.moved = 0
        self.abandoned = False
        self._progress, self._stage, self._total = progress, stage, total
        self._lock = threading.Lock()

    def add(self, count: int, *, moved: bool = True) -> None:
        if self.abandoned:
            raise TransferError("The transfer was stopped. Run again to resume.")
        with self._lock:
            self.done += count
            self.moved += count if moved else 0
            if self._progress:
                self._progress(self._stage, self.done, self._total)

    def counting(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield block
            self.add(len(block))

    @contextmanager
    def threads(self, count: int = _THREADS) -> Iterator[ThreadPoolExecutor]:
        pool, self.abandoned = ThreadPoolExecutor(count), False
        try:
            yield pool
        finally:
            self.abandoned = True
            pool.shutdown(cancel_futures=True)


def push(
    connection: Connection,
    folder: Path,
    model: ModelName,
    *,
    options: ReadOptions | None = None,
    message: str | None = None,
    parent: str | None = None,
    only: Collection[Path] | None = None,
    also: Mapping[str, Path] | None = None,
    progress: Progress | None = None,
) -> Transfer:
    """Make the checkpoint in `folder` the model's newest revision: all its files, or `only` these.

    `also` adds files from elsewhere, by the names that they get in the revision. A config among the `options` becomes
    its config.json.
    """
    if options and options.source_config is not None:
        with _config_file(folder, options.source_config) as config:
            rest, also = ReadOptions(code_date=options.code_date), {**(also or {}), config.name: config}
            return push(
                connection,
                folder,
                model,
                options=rest,
                message=message,
                parent=parent,
                only=only,
                also=also,
                progress=progress,
            )
    if message is not None and (len(message) > MAX_MESSAGE or not message.replace("\n", "").isprintable()):
        raise UsageError(f"A message has at most {MAX_MESSAGE:,} printable characters. Shorten or reword it.")
    if parent is not None and not REVISION_ID.fullmatch(parent):
        raise UsageError(f"{parent!r} is not a revision id. Give the 40 hex digits that `blockport pull` printed.")
    try:
        if folder.is_file():
            raise CheckpointError(
                f"{folder} is a file. Name the checkpoint's folder; if this is an archive, unpack it."
            )
        paths = dict(_walk(folder, folder) if only is None else _named(folder, only))
        if not paths:
            raise CheckpointError(f"{folder}: expected a checkpoint, found no files. Name the checkpoint's folder.")
        paths.update(also or {})
        connection.begin_uploads(model, [])  # A wrong address or token should show before a terabyte is hashed.
        with _hashing(paths.values(), progress) as contents:
            meter = _Meter(progress, "uploading", sum(path.stat().st_size for path in contents))
            connection.retry(partial(_upload_missing, connection, model, contents, meter), lambda: meter.done)
            files = {name: contents[path].result().sha256 for name, path in paths.items()}
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Check the path and its permissions."
        ) from None
    request = CommitRequest(files=files, message=message, **read_options(options).stated())
    if parent is not None:  # An older server refuses a field that it does not know, even a null one.
        request.parent = parent
    revision = connection.commit(model, request)
    kept_card = any(file.path == CARD and file.sha256 != files.get(CARD) for file in revision.files)
    return Transfer(revision, meter.moved, kept_card)


@contextmanager
def _config_file(folder: Path, config: dict[str, Any]) -> Iterator[Path]:
    from blockport.converters.formats.native import CONFIG_FILE, MODEL_TYPE
    from blockport.converters.formats.pytorch.format import is_native
    from blockport.converters.formats.reading import takes_config

    if not takes_config(LocalSource(folder)):
        raise UsageError(
            f"{folder} has no weights that lack their architecture, so it needs no config. Leave that out."
        )
    with TemporaryDirectory(prefix="blockport-") as scratch:
        path = Path(scratch, CONFIG_FILE)
        path.write_text(json.dumps(config | {"model_type": MODEL_TYPE} if is_native(config) else config, indent=2))
        yield path


def _walk(root: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each file. Links to files are followed, since the Hub's cache is made of them."""
    for path in sorted(folder.iterdir()):
        if path.name == _UNFINISHED or is_litter(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _walk(root, path)
        else:
            yield from _named(root, [path])


def _named(root: Path, paths: Collection[Path]) -> Iterator[tuple[str, Path]]:
    for path in paths:
        if not path.is_file():
            raise CheckpointError(
                f"{path}: expected a file, found a special file or a link to a folder or to nothing. "
                "Replace it with what it stands for, or move it out of the folder."
            )
        if name := clean_path(path.relative_to(root).as_posix()):
            yield name, path


@contextmanager
def _hashing(paths: Iterable[Path], progress: Progress | None) -> Iterator[dict[Path, Future[Content]]]:
    """Hash files in the background, the smallest first."""
    sizes = {path: path.stat().st_size for path in paths}
    meter = _Meter(progress, "hashing", sum(sizes.values()))

    def measure(path: Path) -> Content:
        digest, size = hashlib.sha256(), 0
        with path.open("rb") as file:
            while block := file.read(BLOCK_SIZE):
                digest.update(block)
                size += len(block)
                meter.add(len(block))
        return Content(size=size, sha256=digest.hexdigest())

    # A core is left for sending, and more threads than cores would only make the first file later.
    with meter.threads(min(max(usable_cores() - 1, 1), _THREADS)) as pool:
        yield {path: pool.submit(measure, path) for path in sorted(sizes, key=sizes.__getitem__)}


def _waves(contents: Mapping[Path, Future[Content]]) -> Iterator[dict[Path, Content]]:
    """Yield the files as they are hashed, in groups that are each as large as all the earlier ones together."""
    wave: dict[Path, Content] = {}
    earlier = total = 0
    for path, content in contents.items():
        wave[path] = content.result()
        total += wave[path].size
        if total >= max(2 * earlier, _FIRST_WAVE):
            yield wave
            wave, earlier = {}, total
    if wave:
        yield wave


def _upload_missing(
    connection: Connection, model: ModelName, contents: Mapping[Path, Future[Content]], meter: _Meter
) -> None:
    """Send the parts that the server lacks, beginning while later files are still being hashed."""

    def send(path: Path, part: MissingPart) -> None:
        connection.send("PUT", part.url, content=_read(path, part, meter), headers={"Content-Length": str(part.size)})

    def complete(file: MissingFile, parts: list[Future[None]]) -> None:
        for part in parts:
            part.result()
        connection.send("POST", f"{file.complete_url}&heartbeat=true")

    meter.done = 0
    announced: dict[str, Content] = {}
    tasks: list[Future[None]] = []
    try:
        with meter.threads() as pool:
            for wave in _waves(contents):
                new = {content.sha256: path for path, content in wave.items() if content.sha256 not in announced}
                announced |= {content.sha256: content for content in wave.values()}
                # The earlier files are announced again, so that the server holds the whole upload to its limits.
                plan = connection.begin_uploads(model, list(announced.values()))
                missing = [file for file in plan.missing if file.sha256 in new]
                lacking = sum(part.size for file in missing for part in file.parts)
                meter.add(sum(content.size for content in wave.values()) - lacking, moved=False)
                # The pool starts tasks in order, so a file's parts are under way before anything waits for them.
                for file in missing:
                    parts = [pool.submit(send, new[file.sha256], part) for part in file.parts]
                    tasks += [*parts, pool.submit(complete, file, parts)]
            for task in tasks:
                task.result()
    except RemoteError as error:
        # The URLs have expired, or another client has finished the same file. Asking again settles both.
        if error.code in ("unauthorized", "conflict"):
            raise TransferError(str(error)) from None
        raise


def _read(path: Path, part: MissingPart, meter: _Meter) -> Iterator[bytes]:
    left = part.size
    with path.open("rb") as file:
        file.seek(part.offset)
        while left:
            if not (block := file.read(min(left, BLOCK_SIZE))):
                raise CheckpointError(
                    f"{path} has changed while it was being sent. Run again once nothing writes to it."
                )
            left -= len(block)
            yield block
            meter.add(len(block))


def pull(
    connection: Connection, reference: str, folder: Path, *, overwrite: bool = False, progress: Progress | None = None
) -> Transfer:
    """Put a revision's files into `folder`. None appears there until all have arrived and been checked."""
    revision = connection.revision(reference)
    for file in revision.files:
        if clean_path(file.path) != file.path:
            raise UsageError(f"The server named a file {file.path!r}, which no revision can have. Check --server.")
    try:
        there = {file.path: folder / file.path for file in revision.files if os.path.lexists(folder / file.path)}
        with _hashing(filter(Path.is_file, there.values()), progress) as contents:
            hashes = {path: content.result().sha256 for path, content in contents.items()}
        wanted = [file for file in revision.files if hashes.get(folder / file.path) != file.sha256]
        if not overwrite and (clash := next((there[file.path] for file in wanted if file.path in there), None)):
            raise OutputError(f"{clash} exists and differs from the revision's file. Pass --overwrite to replace it.")

        waiting = folder / _UNFINISHED
        waiting.mkdir(parents=True, exist_ok=True)
        names = [hashlib.sha256(f"{file.sha256} {file.path}".encode()).hexdigest() for file in wanted]
        partials = [waiting / name for name in names]
        meter = _Meter(progress, "downloading", sum(file.size for file in wanted))
        with meter.threads() as pool:
            list(pool.map(partial(_download, connection, revision, meter), wanted, partials))
        for file, path in zip(wanted, partials, strict=True):
            (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            path.replace(folder / file.path)
        shutil.rmtree(waiting)
        sync(folder)
        ours = {file.path.partition("/")[0] for file in revision.files}
        others = tuple(sorted(path.name for path in folder.glob("[!.]*") if path.name not in ours))
    except OSError as error:
        raise OutputError(
            f"Cannot write {error.filename2 or error.filename or folder}: {error.strerror}. "
            "Correct that and run again to resume, or pull into another folder."
        ) from None
    replaced = tuple(file.path for file in wanted if file.path in there)
    return Transfer(revision, meter.moved, replaced=replaced, others=others)


def _download(connection: Connection, revision: Revision, meter: _Meter, file: File, path: Path) -> None:
    with path.open("a+b") as output:
        output.seek(0)
        digest = hashlib.file_digest(output, "sha256")
        meter.add(output.tell(), moved=False)

        def fetch_rest() -> None:
            if output.tell() >= file.size or meter.abandoned:
                return
            url = f"{revision.url}/files/{quote(file.path)}"
            with connection.stream("GET", url, headers={"Range": f"bytes={output.tell()}-"}) as response:
                write_hashed(output, meter.counting(gather(response.iter_bytes())), digest)

        connection.retry(fetch_rest, output.tell)
    meter.add(0)  # A file that was abandoned is kept for the next run.
    if digest.hexdigest() != file.sha256:
        path.unlink()
        raise CheckpointError(f"{file.path} arrived with sha256 {digest.hexdigest()}, not {file.sha256}. Run again.")
    sync(path)
