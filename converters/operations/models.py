"""`load` and `save` move a torch model from and to a checkpoint, and `init` writes a new checkpoint."""

import hashlib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.options import Progress, ReadOptions, StrPath
from blockport.converters.core.report import ConversionReport, Origin
from blockport.converters.core.settings import trace_native
from blockport.converters.core.table import require_tensors
from blockport.converters.formats import native
from blockport.converters.formats.reading import ConfigArgument, config_document, read_checkpoint
from blockport.converters.io.source import as_source
from blockport.converters.operations.attachments import attached, read_attachments
from blockport.converters.operations.convert import write_checkpoint
from blockport.converters.operations.destination import Folder
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import UsageError, require_torch
from blockport.model.config import ModelConfig

if TYPE_CHECKING:
    import torch

    from blockport.model.language_model import LanguageModel


def load(
    source: StrPath,
    *,
    device: "str | torch.device" = "cpu",
    dtype: "torch.dtype | None" = None,
    backend: str | None = None,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    adapter: StrPath | None = None,
    text_only: bool = False,
) -> "LanguageModel":
    """Open a checkpoint in any readable format as a torch module in eval mode, by default in float32.

    Tensors that transformers keeps in float32 stay so. `adapter` names a PEFT LoRA adapter to merge.
    `text_only` takes the language model out of a vision-language model.
    """
    require_torch("Loading a model")
    options = ReadOptions.parse(code_date=code_date, source_config=config_document(config), text_only=text_only)
    checkpoint = read_checkpoint(source, options, adapter=adapter)
    from blockport.converters.runtime.weights import load_model

    model = load_model(checkpoint, device, dtype, backend)
    model.attachments = read_attachments(checkpoint.carried, checkpoint.side_files)
    return model


def save(
    model: "LanguageModel",
    destination: StrPath,
    *,
    to: str = "blockport",
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> ConversionReport:
    """Write a model's weights, in the types that they have, to any target.

    A loaded model brings its tokenizer, token ids, context length and other side files. It holds them in memory, as it
    does its weights, so with `overwrite` it can replace the folder that it came from.
    """
    options = ConvertOptions.parse(to=to, max_shard_size=max_shard_size)
    from blockport.converters.runtime.weights import from_torch

    tensors = {name: from_torch(name, tensor) for name, tensor in model.state_dict().items()}
    checkpoint = _in_memory(model.config, tensors, "a torch model")
    require_tensors(tensors, {name: spec.shape for name, spec in model.config.tensors().items()}, "the model")
    with attached(checkpoint, model.attachments) as whole:
        return write_checkpoint(whole, Folder(Path(destination), overwrite), options)


def init(
    config: StrPath | Mapping[str, Any] | ModelConfig,
    destination: StrPath,
    *,
    seed: int = 0,
    to: str = "blockport",
    dtype: object = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ConversionReport:
    """Write a freshly initialised checkpoint, in bounded memory. Each tensor depends only on its name and the seed."""
    options = ConvertOptions.parse(to=to, dtype=dtype, max_shard_size=max_shard_size)
    if type(seed) is not int or seed < 0:
        raise UsageError(f"The seed must be a whole number from 0, found {seed!r}. Pass one such as 0 or 42.")
    folder = Folder(Path(destination), overwrite)
    document, name = read_config(config, folder)
    resolved = native.parse_config(document, name)
    checkpoint = with_token_settings(_in_memory(resolved, draw(resolved, seed), name), document, name)
    return write_checkpoint(checkpoint, folder, options, progress=progress)


def read_config(config: StrPath | Mapping[str, Any] | ModelConfig, destination: Folder) -> tuple[dict[str, Any], str]:
    """Return a config as plain data, and its name in messages. The destination must not replace its file."""
    document = config_document(config) or {}
    if isinstance(config, ModelConfig | Mapping):
        return document, "the config"
    destination.check(as_source(config), 0)
    return document, str(config)


def with_token_settings(checkpoint: Checkpoint, document: Mapping[str, Any], name: str) -> Checkpoint:
    """Take the token ids and context length that a stored config states. Its record of training is not taken."""
    section = native.HUGGINGFACE_SECTION
    if stated := native.parse_carried(document, name).get(section):
        return checkpoint.replace(carried={**checkpoint.carried, section: checkpoint.carried.get(section, {}) | stated})
    return checkpoint


def draw(config: ModelConfig, seed: int) -> Weights:
    """Return fresh lazy tensors for a resolved config. Each depends only on its name and the seed."""
    return {
        key: LazyTensor.drawn(spec.shape, spec.initialization, (seed, *hashlib.sha256(key.encode()).digest()[:16]))
        for key, spec in config.tensors().items()
    }


def _in_memory(config: ModelConfig, tensors: Weights, name: str) -> Checkpoint:
    origin = Origin(path=name, format=native.MODEL_TYPE, era=str(native.FORMAT_VERSION))
    return Checkpoint(origin, config, tensors, trace_native(config, name))
