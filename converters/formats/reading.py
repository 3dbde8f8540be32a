"""This module finds the format of a checkpoint and reads it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from blockport.converters.containers import training_state
from blockport.converters.containers.base import NestedStateError
from blockport.converters.containers.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TORCH_FILE, side_files
from blockport.converters.containers.foreign import known_form, why_unreadable
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.core.options import ReadOptions, StrPath
from blockport.converters.formats import native, registry
from blockport.converters.formats.hub_files import locate
from blockport.converters.formats.pytorch import format as pytorch
from blockport.converters.io.documents import read_document
from blockport.converters.io.hub import HubModel, is_hub_source
from blockport.converters.io.source import MappedSource, Source, as_source
from blockport.converters.rewrites.encoder import drop_encoder
from blockport.errors import BlockportError, CheckpointError, UsageError
from blockport.model.config import ModelConfig

ConfigArgument = StrPath | Mapping[str, Any] | ModelConfig | None
LONE_TOKENIZER = "This is a tokenizer without a model."
_ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)


def config_document(config: ConfigArgument) -> dict[str, Any] | None:
    """Return the content of a config that a caller on this machine gave, perhaps as the path of its file."""
    if isinstance(config, ModelConfig):
        return config.model_dump()
    return None if config is None else dict(config) if isinstance(config, Mapping) else read_document(as_source(config))


def read_checkpoint(
    source: StrPath | Source,
    options: ReadOptions | None = None,
    scratch: Path | None = None,
    *,
    adapter: StrPath | Source | None = None,
) -> Checkpoint:
    """Read the headers and configs of a folder or of `hf://owner/name[@revision]`, and prove that they agree.

    A Hub model is downloaded, unless there is a `scratch` folder for its small files: then it is read by range.
    A PEFT adapter is merged, whether it is named or lies beside the model.
    """
    # An adapter is small, so a wrong name shows before a long download.
    named = locate(adapter, lambda name: name in _ADAPTER_FILES) if adapter else None
    text_only = bool(options and options.text_only)
    folder = locate(source, scratch=scratch, text_only=text_only)
    if options and options.source_config is not None and folder.local and folder.is_file():
        prefix = str(folder).removesuffix(folder.name)  # With its config given, a state dict needs no folder.
        folder = MappedSource.of(str(folder), {folder.name: folder.local}, folder.local.parent, prefix=prefix)
    names, documents = folder.names(), []
    for name in names:
        if name.endswith((".json", ".yaml")):
            with suppress(CheckpointError):  # The reader names it, if it needs it.
                documents.append((folder / name).file())
    checkpoint = _read_format(folder, names, options or ReadOptions())
    label = {"path": str(HubModel.parse(source))} if is_hub_source(source) else {}
    checkpoint = checkpoint.replace(
        folder=folder, documents=tuple(documents), origin=checkpoint.origin.model_copy(update=label)
    )
    if state := [item.name for item in checkpoint.dropped if item.reason == training_state.REASON]:
        checkpoint.log.note(f"Left behind the state of a trainer: {some(state)}.")
    checkpoint = _with_adapter(checkpoint, folder, names, named, str(adapter or checkpoint.origin.path))
    return drop_encoder(checkpoint) if text_only else checkpoint


def _with_adapter(
    checkpoint: Checkpoint, folder: Source, names: list[str], named: Source | None, label: str
) -> Checkpoint:
    """Merge the adapter that was named, or else the one that transformers would find beside the model."""
    # Earlier releases copied an adapter's config, without its weights, into native checkpoints.
    kind, has_weights = checkpoint.origin.format, any(name in names for name in ADAPTER_WEIGHTS)
    beside = ADAPTER_CONFIG in names and (kind == "huggingface" or (kind == native.MODEL_TYPE and has_weights))
    if beside and named and not (named.local and folder.local and named.local.resolve() == folder.local.resolve()):
        raise UsageError(
            f"{folder} has an adapter of its own, so it is unclear whether {label} should replace it or come on top. "
            f"Convert the folder without {option('adapter')} first, or move its {ADAPTER_CONFIG} away."
        )
    if beside:
        if not named:
            checkpoint.log.warn(
                f"An adapter lies beside the model, and is applied as in transformers. If the weights already include "
                f"it, move {ADAPTER_CONFIG} away."
            )
        dropped = (item for item in checkpoint.dropped if item.name not in _ADAPTER_FILES)
        checkpoint, named = checkpoint.replace(dropped=tuple(dropped)), folder
    elif found := [name for name in _ADAPTER_FILES if name in names]:
        why = "transformers applies one only if both its config and its weights lie beside a model that it loads"
        checkpoint.log.warn(f"The adapter in {folder} ({some(found)}) was not merged: {why}.")
    if named is None:
        return checkpoint
    from blockport.converters.formats.huggingface.lora.merge import merge_adapter

    return merge_adapter(checkpoint, named, label)


def describe_lone_adapter(folder: Source) -> str | None:
    """If the folder holds an adapter and no model, check its files and say how to use it."""
    names = folder.names()
    if ADAPTER_CONFIG not in names or any(name in names for name in registry.config_files()):
        return None
    from blockport.converters.formats.huggingface.lora.merge import read_adapter

    read_adapter(folder)
    return known_form(names)


def describe_lone_tokenizer(folder: Source) -> str | None:
    """If the folder holds a tokenizer and no part of a model, check its vocabulary and say how to use it."""
    if any(name in registry.config_files() for name in folder.names()):
        return None
    from blockport.converters.formats.huggingface.tokenizer import has_tokenizer, read_vocabulary

    files, weights = side_files(folder, ())
    if weights or not has_tokenizer(files):
        return None
    read_vocabulary(files)
    return f"{LONE_TOKENIZER} Give it to a conversion as {option('tokenizer')}."


def _read_format(folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
    given = options.source_config is not None
    for each in registry.formats():
        if each.detect(folder, names):
            try:
                checkpoint = each.read(folder, names, options)
            except NestedStateError:  # The file has transformers' name, so only its content shows a trainer's state.
                if pytorch.find_weights(names) != TORCH_FILE:
                    raise
                checkpoint = pytorch.PyTorchFormat().read(folder, names, options)
            if given and checkpoint.origin.format != pytorch.NAME:
                checkpoint.log.note(f"{folder} states its own architecture, so the given config was not used for it.")
            return checkpoint
    weights = pytorch.find_weights(names)
    # Safetensors and transformers' names suggest a folder that has lost its config, rather than one that never had any.
    lost = weights in pytorch.HUB_LAYOUTS or str(weights).endswith(".safetensors")
    if weights and (given or not (lost or _suggest_subfolder(folder))):
        return pytorch.PyTorchFormat().read(folder, names, options)
    configs = " or a ".join(dict.fromkeys(name for each in registry.formats() for name in each.config_files[:1]))
    found = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "") if names else "an empty folder"
    advice = (
        _suggest_subfolder(folder)
        or why_unreadable(names)
        or "Name the folder that holds a model's config and weights."
    )
    raise CheckpointError(f"{folder}: expected a checkpoint, with a {configs}, found {found}. {advice}")


def takes_config(folder: Source) -> bool:
    """Tell whether the folder holds weights that store no architecture, which a given config would describe."""
    names = folder.names()
    detected = next((each for each in registry.formats() if each.detect(folder, names)), None)
    return isinstance(detected, pytorch.PyTorchFormat | None) and pytorch.find_weights(names) is not None


def is_part(name: str) -> bool:
    """Tell whether a subfolder of this name belongs to the checkpoint around it, although it holds weights."""
    return any(each.is_part(name) for each in registry.formats())


def is_unfinished(folder: Source) -> bool:
    """Tell whether the trainer of any format began to save in this folder and never marked it as finished."""
    return any(each.is_unfinished(folder) for each in registry.formats())


def _suggest_subfolder(folder: Source) -> str | None:
    """Advise naming the last finished step, if this folder holds a training run or its steps."""
    children = _children([folder])
    steps = _children([*children, *_children([folder / "export"])], "[0-9].*")
    inside = [each for each in (*children, *steps) if _is_checkpoint(each)]
    if not inside:
        return None

    def recency(path: Source) -> tuple[bool, list[int], str]:
        return not is_unfinished(path), list(map(int, re.findall("[0-9]+", path.name))), str(path)

    return (
        f"It has checkpoints inside it. Name one, such as {max(inside, key=recency)}, "
        "or convert them all with `blockport batch`."
    )


def _is_checkpoint(folder: Source) -> bool:
    with suppress(BlockportError):  # It is a file, or cannot be listed or read.
        names = folder.names()
        return any(name in names for name in registry.config_files()) or any(
            each.detect(folder, names) for each in registry.formats()
        )
    return False


def _children(folders: list[Source], pattern: str = ".*") -> list[Source]:
    found = []
    for folder in folders:
        with suppress(CheckpointError):  # It is a file, or cannot be listed.
            found += [folder / name for name in folder.names() if re.fullmatch(pattern, name)]
    return found
