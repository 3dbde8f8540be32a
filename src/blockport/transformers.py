"""This module makes the native format a transformers model. Importing it registers the model with the Auto classes."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from blockport.converters.containers.folder import side_files
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.attachments import read_attachments
from blockport.errors import CheckpointError
from blockport.model import pretrained
from blockport.model.attachments import Attachments
from blockport.model.config.section import known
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
    """Where blockport is installed, the model also keeps its side files, so that `blockport.save` can write them.

    Its embeddings and its head also answer to the names that they have in a checkpoint.
    """

    @property
    def embeddings(self) -> nn.Module:  # type: ignore[override]
        module = known(self._modules["embeddings"])
        vars(module)["word_embeddings_weight"] = self.embed_tokens.weight
        return module

    @property
    def head(self) -> nn.Module:
        return self.language_model.head

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and options.get("destination") is None:
            options["destination"] = _State({stored: name for name, stored in self._stored_names().items()})
        return super().state_dict(*arguments, **options)

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        if isinstance(places := options.get("device_map"), dict):
            options["device_map"] = _with_module_names(places)
        loaded = super().from_pretrained(*arguments, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.language_model.attachments = _side_files_of(model.name_or_path, options.get("subfolder") or "")
        return loaded


class _State(OrderedDict[str, Tensor]):
    """This state dict also finds a tensor by its stored name. It is pickled as a plain one."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__()
        self._names = names
        self._metadata: dict[str, Any] = OrderedDict()  # torch keeps the versions of modules here.

    def __missing__(self, stored: str) -> Tensor:
        if stored not in self._names:
            raise KeyError(stored)
        return self[self._names[stored]]

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> Any:
        return OrderedDict, (), {"_metadata": self._metadata}, None, iter(self.items())


def _with_module_names(places: dict[str, Any]) -> dict[str, Any]:
    """Extend a device map that names `embeddings` or `head` to the modules that hold their parameters."""
    modules = {"embeddings": ("embeddings", "embed_tokens"), "head": ("final_norm", "lm_head")}
    extended = {name: places[part] for part in modules if part in places for name in modules[part]}
    return extended | {name: place for name, place in places.items() if name != "head"}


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
