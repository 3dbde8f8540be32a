"""This module makes the native format a transformers model. Importing it registers the model with the Auto classes."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from blockport.converters.containers.folder import side_files
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.attachments import read_attachments
from blockport.errors import CheckpointError
from blockport.model import pretrained
from blockport.model.attachments import Attachments
from blockport.model.document import CONFIG_FILE, MODEL_TYPE, SHIM_FILE
from blockport.model.pretrained import (
    BlockportCache,
    BlockportConfig,
    BlockportForSequenceClassification,
    BlockportModel,
)

__all__ = [
    "BlockportCache",
    "BlockportConfig",
    "BlockportForCausalLM",
    "BlockportForSequenceClassification",
    "BlockportModel",
]


class BlockportForCausalLM(pretrained.BlockportForCausalLM):  # type: ignore[no-untyped-call]
    """Where blockport is installed, the model also keeps its side files, so that `blockport.save` can write them."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(*arguments, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.language_model.attachments = _side_files_of(model.name_or_path, options.get("subfolder") or "")
        return loaded


def _side_files_of(name: str, subfolder: str) -> Attachments:
    """transformers fetches and reads only a model's config and weights, so the rest must not stop it."""
    folder = Path(name, subfolder)
    if not name or not folder.is_dir():
        reason = "from_pretrained does not fetch them. Copy them, or open the model with blockport.load."
        return Attachments(missing={f"the tokenizer and other side files of {name}": reason})
    try:
        return read_attachments({}, side_files(LocalSource(folder), {CONFIG_FILE, SHIM_FILE})[0])
    except CheckpointError as error:
        return Attachments(missing={f"the tokenizer and other side files of {name}": str(error)})


AutoConfig.register(MODEL_TYPE, BlockportConfig, exist_ok=True)
AutoModel.register(BlockportConfig, BlockportModel, exist_ok=True)
AutoModelForCausalLM.register(BlockportConfig, BlockportForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(BlockportConfig, BlockportForSequenceClassification, exist_ok=True)
