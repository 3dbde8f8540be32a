"""Choosing the reader for a folder, and the writer for a target."""

import os
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from blockport.converters.containers.folder import some
from blockport.converters.containers.foreign import is_optimizer_state, why_unreadable
from blockport.converters.core.checkpoint import Checkpoint, Output, UnfitError
from blockport.converters.core.options import TARGETS
from blockport.converters.core.report import TargetFit
from blockport.converters.formats import native
from blockport.converters.formats.fast_llm import reader as fast_llm_reader
from blockport.converters.formats.fast_llm import writer as fast_llm_writer
from blockport.converters.formats.fast_llm.config_writing.write_config import DIALECTS, write_config
from blockport.converters.io import hub
from blockport.converters.io.documents import read_document
from blockport.converters.io.files import SourceFile, unreadable
from blockport.errors import BlockportError, CheckpointError, UnsupportedTargetError

if TYPE_CHECKING:
    from blockport.converters.formats.huggingface.writer import Writer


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


def read(source: str | os.PathLike[str], code_date: date | None = None, scratch: Path | None = None) -> Checkpoint:
    """Read the headers and configs of a folder or of `hf://owner/name[@revision]`, and prove that they agree.

    Given a `scratch` folder, only the headers of a Hub model are fetched, so its tensors have no values.
    """
    if not hub.is_hub_source(source):
        return _read_folder(Path(source), code_date)
    name, folder = str(hub.HubModel.parse(source)), hub.download(source, scratch, headers_only=bool(scratch)).folder
    try:
        checkpoint = _read_folder(folder, code_date)
    except BlockportError as error:
        raise type(error)(str(error).replace(str(folder), name)) if scratch else error from None
    return checkpoint.replace(origin=checkpoint.origin.model_copy(update={"path": name}))


def _read_folder(folder: Path, code_date: date | None) -> Checkpoint:
    names, documents = list_folder(folder), []
    for name in names:
        if name.endswith((".json", ".yaml")):
            with suppress(CheckpointError):  # The reader names it, if it needs it.
                documents.append(SourceFile.at(folder / name))
    return _read_format(folder, names, code_date).replace(folder=folder, documents=tuple(documents))


def _read_format(folder: Path, names: list[str], code_date: date | None) -> Checkpoint:
    described = fast_llm_reader.has_metadata(names)
    if native.CONFIG_FILE in names and not described:
        document = read_document(folder / native.CONFIG_FILE)
        if document.get("model_type") == native.MODEL_TYPE:
            return native.read(folder)
        from blockport.converters.formats.huggingface import reader

        return reader.read(folder, names, document, code_date)
    if fast_llm_reader.detect(names):
        return fast_llm_reader.read(folder, names, code_date)
    found = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "") if names else "an empty folder"
    advice = (
        _point_inside(folder) or why_unreadable(names) or "Name the folder that holds a model's config and weights."
    )
    raise CheckpointError(
        f"{folder}: expected a checkpoint, with a metadata.yaml or a config.json, found {found}. {advice}"
    )


def _point_inside(folder: Path) -> str | None:
    """If this is the folder of a run, or of its steps, name the last step that was finished."""
    inside = {
        path.parent
        for place in ("*", "*/[0-9]*", "export/*/[0-9]*")
        for name in ("metadata.yaml", "state_dict.safetensors.index.json", native.CONFIG_FILE)
        for path in _glob(folder, f"{place}/{name}")
    }
    if not inside:
        return None

    def lateness(path: Path) -> tuple[bool, list[int], Path]:
        return not fast_llm_reader.is_unfinished(path), list(map(int, re.findall("[0-9]+", path.name))), path

    return (
        f"It has checkpoints inside it. Name one, such as {max(inside, key=lateness)}, "
        "or convert them all with `blockport batch`."
    )


def _glob(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return list(folder.glob(pattern))
    return []


def why_no_moments(checkpoint: Checkpoint) -> str | None:
    """Explain why an optimizer state that the source has was not read. The answer is None if it shows none."""
    if any(name.endswith("/exp_avgs") for name in checkpoint.stored):
        return "its LoRA adapters are merged into the weights, to which their moments do not belong"
    files = [*(item.name for item in checkpoint.dropped if item.tensor is None), *checkpoint.side_files]
    if places := sorted({name.partition("/")[0] for name in files if is_optimizer_state(name)}):
        return f"blockport reads only Fast-LLM's optimizer state, and not that in {some(places)}"
    return None


class Targets:
    """The formats as one checkpoint meets them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def _huggingface(self) -> "Writer":
        from blockport.converters.formats.huggingface.writer import Writer

        return Writer(self._checkpoint)

    def write(self, target: str) -> Output:
        try:
            return self._write(target)
        except UnfitError as error:
            fitting = {other: fit for other in TARGETS if other != target and (fit := self.fit(other)).fits}
            others = "No format fits with the optimizer state. Convert the weights alone, without --keep-optimizer."
            if fitting:
                own_type = "hf" in fitting and fitting["hf"].model_type == native.MODEL_TYPE
                caveat = " Users of the hf output will need blockport installed." if own_type else ""
                others = f"Formats that fit: {', '.join(fitting)}.{caveat} Choose one of these formats."
            obstacles = "; ".join(error.obstacles[:5]) + ("; and more" if len(error.obstacles) > 5 else "")
            raise UnsupportedTargetError(f"{target} cannot hold this model: {obstacles}. {others}") from None

    def fit(self, target: str) -> TargetFit:
        try:
            if target in DIALECTS:  # Its config alone decides, and a table of tensors is much of the work.
                write_config(self._checkpoint.fork(), DIALECTS[target])
                return TargetFit(fits=True, obstacles=[])
            output = self._write(target)
        except UnfitError as error:
            return TargetFit(fits=False, obstacles=error.obstacles)
        chosen = output.settings.get("model_type", native.MODEL_TYPE) if target == "hf" else None
        return TargetFit(fits=True, obstacles=[], model_type=chosen)

    def _write(self, target: str) -> Output:
        checkpoint = self._checkpoint.fork()
        if target == "blockport":
            if checkpoint.moments:
                raise UnfitError(["the native format holds no optimizer state"])
            return native.write(checkpoint)
        if target.partition(":")[0] == "hf":
            return self._huggingface.write(target.partition(":")[2] or None)
        if target == "fast-llm-resume":
            if not checkpoint.moments:
                raise UnfitError([why_no_moments(checkpoint) or "it has no optimizer state to resume from"])
            from blockport.converters.formats.fast_llm.distributed.writer import write_resumable

            return write_resumable(checkpoint)
        return fast_llm_writer.write(checkpoint, DIALECTS[target])
