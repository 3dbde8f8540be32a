"""This module joins bare weights to a Hugging Face or native config, whose own reader then interprets them."""

from pathlib import Path
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import Origin
from blockport.converters.formats import native
from blockport.converters.formats.huggingface import reader as huggingface
from blockport.converters.formats.huggingface.vision.language import names_in_whole, text_settings
from blockport.converters.formats.pytorch.format import NAME, find_weights, is_native
from blockport.converters.formats.pytorch.state import NOT_THE_MODEL, open_state, pick_model
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import MappedSource, Source
from blockport.converters.rewrites.common import WORDS
from blockport.errors import AmbiguousCheckpointError, CheckpointError


def read(folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
    weights = find_weights(names)
    assert weights is not None
    state, path, document = open_state(folder, weights), folder / native.CONFIG_FILE, options.source_config
    if document is not None:
        path = MappedSource.of(f"The config given for {folder}", {}, Path(), headers_only=folder.headers_only)
    elif native.CONFIG_FILE in names:
        document = read_document(path)
    else:
        # A server keeps an upload that only lacks its config, since a conversion can still supply that.
        raise (AmbiguousCheckpointError if state.tensors else CheckpointError)(
            f"{folder}: expected a config, found only a PyTorch {state.container} ({weights}), which stores no "
            f"architecture. Put the model's {native.CONFIG_FILE} beside it, or give a Hugging Face or native config "
            f"with {option('source_config')}."
        )
    stored, dropped = pick_model(state, _embedding_names(document, path), folder / weights)
    if is_native(document):
        checkpoint = native.interpret(folder, path, document, lambda: (stored, state.files))
    else:
        checkpoint = huggingface.interpret(folder, path, document, lambda: (stored, state.files, {}), options)
    if outside := [item.name for item in dropped if item.reason == NOT_THE_MODEL]:
        checkpoint.log.warn(f"Left out {some(outside)}, whose tensors lie outside the model that the config describes.")
    return checkpoint.replace(
        origin=Origin(path=str(folder), format=NAME, era=state.container),
        dropped=(*dropped, *checkpoint.dropped),
        why_no_moments="blockport does not read the optimizer of a PyTorch training state",
        stock=False,  # transformers cannot load these files.
    )


def _embedding_names(document: dict[str, Any], path: Source) -> list[str]:
    """Return the names that the word embeddings may have, counted from the top of the whole model."""
    if is_native(document):
        return [WORDS]
    family = huggingface.family_of(document, path, text_only=True)
    return huggingface.embedding_names(family) + (names_in_whole(family) if text_settings(document) else [])
