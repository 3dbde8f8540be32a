"""This module writes outputs so that each appears whole and durable, or not at all.

A folder is built as `new` in a hidden staging folder beside its destination, and then renamed. An output that it
replaces waits there as `old` until the rename is on disk.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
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
    """Refuse a destination that cannot take `size` bytes, or whose replacement would harm the source."""
    target = _resolve(destination)
    if source is not None:
        if lies_in(target, source):
            raise OutputError(f"{destination} is the source or lies in it, {UNCHANGED}. Name a folder outside it.")
        if lies_in(source, target):
            raise OutputError(f"{destination} holds the source, {UNCHANGED}. Name another destination.")
    if os.path.lexists(destination):
        if not overwrite:
            raise _already_exists(destination)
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
    free = shutil.disk_usage(parent).free + _leftover_size(_staging_path(target))
    if free < size:
        raise OutputError(f"{destination} needs {size:,} bytes, but only {free:,} are free there. {_MAKE_ROOM}")


def check_inputs(destination: Path, inputs: Collection[Path]) -> None:
    """Refuse if replacing the destination, or clearing its staging folder, would delete one of these files."""
    for folder in (destination, _staging_path(_resolve(destination))):
        require_no_inputs(folder, inputs)


def clear_leftovers(destination: Path, check: Callable[[Path], None]) -> None:
    """Delete the staging folder of a run that was killed after it had published, unless `check` refuses that."""
    with suppress(OSError, OutputError):
        if (staging := _staging_path(target := _resolve(destination))).is_dir():
            check(staging)
            with _locked(staging, target):
                pass


def _already_exists(destination: Path) -> OutputError:
    return OutputError(f"{destination} already exists. Pass --overwrite to replace it whole.")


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


def _leftover_size(staging: Path) -> int:
    """Return the size of the partial output of a killed run, which the next run deletes before it writes."""
    with suppress(OSError):
        return sum(path.stat().st_blocks * 512 for path in (staging / "new").rglob("*"))
    return 0


def _staging_path(target: Path) -> Path:
    name = os.fsencode(target.name)
    return target.with_name(f".{target.name if len(name) < 200 else hashlib.sha256(name).hexdigest()}{STAGING_SUFFIX}")


@contextmanager
def staged(destination: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, which is synced and becomes the destination if the block ends without an error."""
    target = destination.resolve()
    try:
        with _parents_made(target), _locked(_staging_path(target), target) as staging:
            if os.path.lexists(target) and not overwrite:  # It may have just been restored after a killed run.
                raise _already_exists(destination)
            (staging / "new").mkdir()
            yield staging / "new"
            for path in [*(staging / "new").rglob("*"), staging / "new"]:
                sync(path)
            _swap(staging, target, overwrite)
            sync(target.parent)
    except OSError as error:
        cause = "the disk is full" if error.errno in _FULL else error.strerror or error
        old = _staging_path(target) / "old"
        left = f"The old output is in {old}." if os.path.lexists(old) else "Nothing was left behind."
        raise OutputError(f"{destination} cannot be written: {cause}. {left} {_advice(error)}") from None


def publish_file(path: Path, data: bytes, *, overwrite: bool) -> None:
    try:
        target = _resolve(path)
        if path.exists() and not path.is_file():  # A device or a pipe, such as /dev/stdout, cannot be replaced.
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
    """Lock the staging folder and empty it. Its name is fixed, so the next run finds what a killed one left."""
    busy = OutputError(f"Another conversion is writing {target}. Wait for it to end, or name another destination.")
    staging.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # filelock 4.7 would add 14 ms to a conversion of 0.35 s, and it too raises where a file system has no locks.
        try:
            lock = stack.enter_context((staging / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), (staging / "lock").stat()):
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        except OSError as error:
            # Some network file systems have no locks. There, only its unfinished output shows that another run exists.
            if error.errno not in _NO_LOCKS:
                raise
            if (staging / "new").exists():
                _restore(staging, target)  # The advice to delete the folder must not cost the old output.
                raise OutputError(f"{busy} If it was killed, delete {staging}.") from None
        try:
            _clear(staging, target)
            yield staging
        finally:
            _clear(staging, target)  # If this fails, the folder may still hold the old output, so it stays.
            shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, target: Path, overwrite: bool) -> None:
    """Move the old output aside and the new one in. Linux can do both in one call, but not on NFS."""
    if os.path.lexists(target):
        if not overwrite:
            raise OutputError(f"{target} appeared while it was being written. Pass --overwrite to replace it whole.")
        target.rename(staging / "old")
    (staging / "new").rename(target)


def _restore(staging: Path, target: Path) -> None:
    """Put the old output back if a run stopped halfway through `_swap`. Once `new` is gone, `old` may be incomplete."""
    if os.path.lexists(staging / "old") and (staging / "new").exists() and not os.path.lexists(target):
        (staging / "old").rename(target)


def _clear(staging: Path, target: Path) -> None:
    _restore(staging, target)
    for path in (staging / "new", staging / "old"):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
