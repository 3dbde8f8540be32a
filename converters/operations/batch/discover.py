"""This module finds the checkpoints in a tree of folders."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from blockport.converters.containers.folder import is_weight_file
from blockport.converters.containers.foreign import why_unreadable
from blockport.converters.formats import registry
from blockport.converters.formats.pytorch.format import find_weights
from blockport.converters.formats.reading import is_part, is_unfinished
from blockport.converters.io.files import unreadable
from blockport.converters.io.litter import is_litter
from blockport.converters.io.publish import STAGING_SUFFIX
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.batch.recordings import Recordings

OWN_FOLDER = "_checkpoint"
"""A checkpoint with others inside it has its output in this subfolder, so that each output can be replaced alone."""

_SKIPPED_LINK = (
    "It is a link to a folder, which this batch does not follow. Run a batch on the folder that it leads to."
)
_STEP = re.compile(r"(?:(?:checkpoint|step|iter)[-_])?(\d{1,18})", re.ASCII)


@dataclass(frozen=True)
class Found:
    path: PurePosixPath
    """The path is relative to the root."""
    folder: Path
    output: PurePosixPath
    unfinished: bool = False
    error: str | None = None
    """This text says why the folder could not even be listed."""
    unreadable: str | None = None
    """This text says why the batch cannot read what the folder holds."""
    skipped_link: bool = False
    """The folder is a link that the search did not follow."""
    damage: str | None = None
    """This text says what an unfinished step lacks, if it was looked into."""
    warnings: tuple[str, ...] = ()

    @property
    def lacks(self) -> str:
        """This clause says how the trainer would have marked an unfinished step."""
        return (
            "it comes after the run's latest iteration"
            if self.folder.name.startswith("iter_")
            else "it has no `ok` file"
        )


def matches(path: PurePosixPath, pattern: str) -> bool:
    """A pattern matches a path, a folder above it, or, if it has no slash, any one name in it."""
    pattern = pattern.removeprefix("./").rstrip("/")
    candidates = [str(each) for each in (path, *path.parents[:-1])] + ([] if "/" in pattern else list(path.parts))
    return any(candidate == pattern or fnmatchcase(candidate, pattern) for candidate in candidates)


def _is_checkpoint(folder: Path, names: list[str]) -> bool:
    """Tell a checkpoint, even one that lost its weights, from a data set or tool whose config has the same name."""
    configs = [(name, each.config_words) for each in registry.formats() for name in each.config_files if name in names]
    if not configs:
        return any(each.detect(LocalSource(folder), names) and not each.is_run(names) for each in registry.formats())
    if any(each.is_run(names) and each.detect(LocalSource(folder), names) for each in registry.formats()):
        return False
    if any(is_weight_file(name) or name.endswith((".index.json", ".distcp")) or is_part(name) for name in names):
        return True
    for name, words in configs:
        with suppress(OSError):
            if (folder / name).is_file() and (folder / name).stat().st_size < 1 << 24:
                text = (folder / name).read_bytes().replace(b"\0", b"").decode(errors="replace")
                if not words or any(word in text for word in words):
                    return True
    return False


def discover(
    root: Path,
    skip: Collection[Path] = (),
    *,
    follow_links: bool = True,
    recordings: Recordings | None = None,
    with_config: bool = False,
) -> list[Found]:
    """Each folder is visited once, and under its real path rather than a link's where both lie in the tree.

    `with_config` says that the batch has a config for weights that store no architecture.
    """
    LocalSource(root).names()  # This refuses a root that cannot be listed.
    seen = {(status.st_dev, status.st_ino) for status in (path.stat() for path in skip if path.exists())}
    real, links = deque([PurePosixPath()]), deque[PurePosixPath]()
    found: list[Found] = []
    inside = root.resolve()
    while real or links:
        path = (real or links).popleft()
        folder = root / path
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            found.append(Found(path, folder, path, error=str(unreadable(folder, error))))
            continue
        unfinished = is_unfinished(LocalSource(folder))
        # A recording is a safetensors file too, but it is no sign of a model.
        entries = [each for each in entries if _is_folder(each) or not (recordings and recordings.matches(each.name))]
        names = [entry.name for entry in entries]
        files = [entry.name for entry in entries if not _is_folder(entry)]
        if has_row := _is_checkpoint(folder, names) or (with_config and find_weights(names) is not None):
            found.append(Found(path, folder, path, unfinished))
        else:
            bare_step, reason = unfinished and files == names, why_unreadable([*files, *filter(is_part, names)])
            if has_row := bool(bare_step or reason):
                found.append(Found(path, folder, path, bare_step, unreadable=reason))
        for entry in entries:
            if has_row and is_part(entry.name):
                continue
            if not _is_folder(entry) or is_litter(entry.name, caches=False) or entry.name.endswith(STAGING_SUFFIX):
                continue
            if not entry.is_symlink():
                real.append(path / entry.name)
                continue
            link, target = path / entry.name, Path(entry.path).resolve()
            # A link to a folder above the root is a loop too, and would pull in all that lies beside it.
            if inside.is_relative_to(target) or any(target.is_relative_to(each.resolve()) for each in skip):
                continue
            if follow_links:
                links.append(link)
            elif not target.is_relative_to(inside):
                found.append(Found(link, root / link, link, unreadable=_SKIPPED_LINK, skipped_link=True))
    return _with_outputs(sorted(found, key=lambda each: natural_order(each.path)), root)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The entry is a link that leads to itself.
        return False


def natural_order(path: PurePosixPath) -> list[tuple[int, str]]:
    return [(int(step[1]) if (step := _STEP.fullmatch(part)) else -1, part) for part in path.parts]


def _with_outputs(found: list[Found], root: Path) -> list[Found]:
    # Unreadable weights never get an output, so they do not move that of the checkpoint around them.
    ancestors = {parent for each in found if each.unfinished or not each.unreadable for parent in each.path.parents}

    def output(path: PurePosixPath) -> PurePosixPath:
        return path / OWN_FOLDER if path in ancestors else path if path.parts else PurePosixPath(root.resolve().name)

    return [replace(each, output=output(each.path)) for each in found]


def select(found: Iterable[Found], include: Collection[str], exclude: Collection[str], *, latest: bool) -> list[Found]:
    chosen = [
        each
        for each in found
        if (not include or any(matches(each.path, pattern) for pattern in include))
        and not any(matches(each.path, pattern) for pattern in exclude)
    ]
    if not latest:
        return chosen
    last: dict[PurePosixPath, int] = {}
    for each in chosen:
        if (place := _run_and_step(each.path)) and not (each.unfinished or each.unreadable):
            last[place[0]] = max(last.get(place[0], 0), place[1])
    return [each for each in chosen if not (place := _run_and_step(each.path)) or place[1] >= last.get(place[0], 0)]


def _run_and_step(path: PurePosixPath) -> tuple[PurePosixPath, int] | None:
    """A run holds `checkpoint/<step>` and `export/<format>/<step>`, or just its steps."""
    if not (step := _STEP.fullmatch(path.name)):
        return None
    above = path.parents[
        : 2 if path.name.isdigit() else 1
    ]  # `checkpoints/a/iter_1` and `checkpoints/b/iter_2` are two.
    holders = [parent for parent in above if parent.name in ("checkpoint", "checkpoints", "export")]
    return (holders[0].parent if holders else path.parent), int(step[1])
