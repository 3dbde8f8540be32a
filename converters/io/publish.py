"""An output appears whole and durable, or not at all."""

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from blockport.converters.io.disk import sync
from blockport.converters.io.overlap import UNCHANGED, files_under, lies_in, require_no_inputs
from blockport.errors import OutputError

STAGING_SUFFIX = ".blockport-partial"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAKE_ROOM = "Free some space, or name a destination on another disk."
_GET_ACCESS = "Get the right to write there, or name another destination."


def check_destination(destination: Path, source: Path | None, *, overwrite: bool, size: int) -> None:
    """Refuse up front what would fail, or do harm, at the end."""
    target = _resolve(destination)
    if source is not None:
        if lies_in(target, source):
            raise OutputError(f"{destination} is the source or lies in it, {UNCHANGED}. Name a folder outside it.")
        if lies_in(source, target):
            raise OutputError(f"{destination} holds the source, {UNCHANGED}. Name another destination.")
    if os.path.lexists(destination):
        if not overwrite:
            raise OutputError(f"{destination} already exists. Pass --overwrite to replace it whole.")
        if lies_in(Path.cwd(), target):
            raise OutputError(
                f"{destination} holds the working directory, so it cannot be replaced. Run this from another folder."
            )
    if source is not None and any(map(os.path.lexists, (target, _staging_path(target)))):
        check_inputs(destination, list(files_under(source)))
    parent = next(parent for parent in target.parents if os.path.exists(parent))  # noqa: PTH110 - never raises
    if not parent.is_dir():
        raise OutputError(f"{destination} cannot be made, because {parent} is not a folder. Name another destination.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise OutputError(f"{destination} cannot be made, because {parent} is not writable. {_GET_ACCESS}")
    free = shutil.disk_usage(parent).free + _size_of(_staging_path(target))
    if free < size:
        raise OutputError(f"{destination} needs {size:,} bytes, but only {free:,} are free there. {_MAKE_ROOM}")


def check_inputs(destination: Path, inputs: Collection[Path]) -> None:
    """Refuse if one of these files would go with the destination, or with what a killed run left beside it."""
    for doomed in (destination, _staging_path(_resolve(destination))):
        require_no_inputs(doomed, inputs)


def _resolve(path: Path) -> Path:
    try:
        return path.resolve()
    except RuntimeError:
        raise OutputError(f"{path} leads into a loop of links. Remove the link, or name another destination.") from None


def _advice(error: OSError) -> str:
    if error.errno in _FULL:
        return _MAKE_ROOM
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return _GET_ACCESS
    return "Check the path and its disk, or name another destination."


def _size_of(folder: Path) -> int:
    """The space held by what a killed run left, which the next one frees."""
    with suppress(OSError):
        return sum(path.stat().st_blocks * 512 for path in (folder / "new").rglob("*"))
    return 0


def _staging_path(target: Path) -> Path:
    name = os.fsencode(target.name)
    return target.with_name(f".{target.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}{STAGING_SUFFIX}")


@contextmanager
def staged(destination: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to build in, beside the destination. If the block ends without an error, it is synced and renamed."""
    target = destination.resolve()
    try:
        with _parents_made(target), _locked(_staging_path(target), target) as staging:
            (staging / "new").mkdir()
            yield staging / "new"
            _sync_tree(staging / "new")
            _rename(staging, target, overwrite)
            sync(target.parent)
    except OSError as error:
        cause = "the disk is full" if error.errno in _FULL else error.strerror or error
        raise OutputError(
            f"{destination} cannot be written: {cause}. Nothing was left behind. {_advice(error)}"
        ) from None


def publish_file(path: Path, data: bytes, *, overwrite: bool) -> None:
    try:
        target = _resolve(path)
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_bytes(data)
            return
        if target.exists() and not overwrite and target.read_bytes() != data:
            raise OutputError(f"{path} already exists. Pass --overwrite to replace it.")
        with _parents_made(target), tempfile.TemporaryDirectory(STAGING_SUFFIX, ".", target.parent) as folder:
            new = Path(folder) / "new"
            new.write_bytes(data)
            sync(new)
            new.replace(target)
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error.strerror or error}. {_advice(error)}") from None


@contextmanager
def _parents_made(target: Path) -> Iterator[None]:
    missing = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for parent in missing:
                parent.rmdir()
        raise
    for parent in missing:
        sync(parent.parent)


@contextmanager
def _locked(staging: Path, target: Path) -> Iterator[Path]:
    """The staging folder has a fixed name and is locked: a second run is refused, and a killed one is cleaned up."""
    busy = OutputError(f"Another conversion is writing {target}. Wait for it to end, or name another destination.")
    staging.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((staging / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), (staging / "lock").stat()):
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        except OSError as error:
            # Some network file systems have no locks. There, another run's folder is all that shows it.
            if error.errno not in _NO_LOCKS:
                raise
            if (staging / "new").exists():
                raise OutputError(f"{busy} If it was killed, delete {staging}.") from None
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        stack.callback(_clear, staging, target)
        _clear(staging, target)
        yield staging


def _clear(staging: Path, target: Path) -> None:
    if os.path.lexists(staging / "old") and not os.path.lexists(target):  # Stopped between the two renames.
        (staging / "old").rename(target)
    for path in (staging / "new", staging / "old"):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _rename(staging: Path, target: Path, overwrite: bool) -> None:
    if os.path.lexists(target):
        if not overwrite:
            raise OutputError(f"{target} appeared while it was being written. Pass --overwrite to replace it whole.")
        if _exchange(staging / "new", target):
            return
        target.rename(staging / "old")
    (staging / "new").rename(target)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    working_directory, exchange = -100, 2
    return bool(
        renameat2 and renameat2(working_directory, os.fsencode(a), working_directory, os.fsencode(b), exchange) == 0
    )


def _sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)
