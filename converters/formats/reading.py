"""This module finds the format of a checkpoint and reads it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from blockport.converters.containers.foreign import why_unreadable
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import ReadOptions
from blockport.converters.formats import registry
from blockport.converters.io import hub
from blockport.converters.io.files import SourceFile, unreadable
from blockport.errors import BlockportError, CheckpointError


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 - only the names are needed
    except FileNotFoundError:
        raise CheckpointError(
            f"{folder}: expected a checkpoint folder, but there is no such path. "
            "Check its spelling, or write hf://owner/name for a model on the Hub."
        ) from None
    except NotADirectoryError:
        raise CheckpointError(f"{folder}: expected a checkpoint folder, found a file. Name its folder.") from None
    except OSError as error:
        raise unreadable(folder, error) from None


def read_checkpoint(
    source: str | os.PathLike[str], options: ReadOptions | None = None, scratch: Path | None = None
) -> Checkpoint:
    """Read the headers and configs of a folder or of `hf://owner/name[@revision]`, and prove that they agree.

    Given a `scratch` folder, only the headers of a Hub model are fetched, so its tensors have no values.
    """
    options = options or ReadOptions()
    if not hub.is_hub_source(source):
        return _read_folder(Path(source), options)
    name, folder = str(hub.HubModel.parse(source)), hub.download(source, scratch, headers_only=bool(scratch)).folder
    try:
        checkpoint = _read_folder(folder, options)
    except BlockportError as error:
        raise type(error)(str(error).replace(str(folder), name)) if scratch else error from None
    return checkpoint.replace(origin=checkpoint.origin.model_copy(update={"path": name}))


def _read_folder(folder: Path, options: ReadOptions) -> Checkpoint:
    names, documents = list_folder(folder), []
    for name in names:
        if name.endswith((".json", ".yaml")):
            with suppress(CheckpointError):  # The reader names it, if it needs it.
                documents.append(SourceFile.at(folder / name))
    return _read_format(folder, names, options).replace(folder=folder, documents=tuple(documents))


def _read_format(folder: Path, names: list[str], options: ReadOptions) -> Checkpoint:
    for each in registry.formats():
        if each.detect(folder, names):
            return each.read(folder, names, options)
    configs = " or a ".join(dict.fromkeys(each.config_files[0] for each in registry.formats()))
    found = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "") if names else "an empty folder"
    advice = (
        _suggest_subfolder(folder)
        or why_unreadable(names)
        or "Name the folder that holds a model's config and weights."
    )
    raise CheckpointError(f"{folder}: expected a checkpoint, with a {configs}, found {found}. {advice}")


def is_unfinished(folder: Path) -> bool:
    """Tell whether the trainer of any format began to save in this folder and never marked it as finished."""
    return any(each.is_unfinished(folder) for each in registry.formats())


def _suggest_subfolder(folder: Path) -> str | None:
    """Advise naming the last finished step, if this folder holds a training run or its steps."""
    inside = {
        path.parent
        for place in ("*", "*/[0-9]*", "export/*/[0-9]*")
        for name in registry.config_files()
        for path in _glob(folder, f"{place}/{name}")
    }
    if not inside:
        return None

    def recency(path: Path) -> tuple[bool, list[int], Path]:
        return not is_unfinished(path), list(map(int, re.findall("[0-9]+", path.name))), path

    return (
        f"It has checkpoints inside it. Name one, such as {max(inside, key=recency)}, "
        "or convert them all with `blockport batch`."
    )


def _glob(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return list(folder.glob(pattern))
    return []
