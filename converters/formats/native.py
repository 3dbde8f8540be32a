"""blockport's own format holds any model, as a `config.json` and safetensors shards with the usual index."""

from collections.abc import Mapping
from typing import Any

from blockport.converters.containers.folder import arrange_hub_layout, main_dtype, read_hub_layout, side_files
from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft
from blockport.converters.core.format import Format, Target
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Files, Output
from blockport.converters.core.report import Origin
from blockport.converters.core.settings import trace_native
from blockport.converters.core.table import require_tensors
from blockport.converters.formats.wrappers import unwrap
from blockport.converters.io.documents import dump_json, read_document
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, ConfigError
from blockport.model.config import ModelConfig
from blockport.model.config.base import InvalidConfigError

CONFIG_FILE = "config.json"
MODEL_TYPE = "blockport"
FORMAT_VERSION = 1

_ENVELOPE = ("model_type", "format_version", "carried", "$schema")

# With these, transformers finds the model's classes where blockport is installed.
SHIM_FILE = "modeling_blockport.py"
SHIM = b"from blockport.transformers import BlockportConfig, BlockportForCausalLM  # noqa: F401\n"
_CLASSES = {
    "architectures": ["BlockportForCausalLM"],
    "auto_map": {
        "AutoConfig": "modeling_blockport.BlockportConfig",
        "AutoModelForCausalLM": "modeling_blockport.BlockportForCausalLM",
    },
}
HUGGINGFACE_SECTION = "huggingface"
"""This section of `carried` holds the settings of a Hugging Face config that are not part of the model."""
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
CONTEXT_KEY = "max_position_embeddings"
_AT_THE_TOP = {**{name: name for name in TOKEN_KEYS}, CONTEXT_KEY: "context_length"}
"""transformers and its users look for these carried settings at the top of a config."""
_FOR_TRANSFORMERS = (*_CLASSES, *_AT_THE_TOP, "dtype")


def parse_config(document: Mapping[str, Any], name: object) -> ModelConfig:
    """Parse and resolve a config, whether blockport stored it or a person wrote it."""
    version = document.get("format_version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ConfigError(
            f"{name}: expected format_version {FORMAT_VERSION}, found {version!r:.40}. "
            "If a newer blockport wrote this, upgrade to read it."
        )
    envelope = (*_ENVELOPE, *(_FOR_TRANSFORMERS if "model_type" in document else ()))
    draft = Draft.read({key: value for key, value in document.items() if key not in envelope}, ConversionLog(str(name)))
    try:
        return ModelConfig.parse(draft.plain()).resolve()
    except InvalidConfigError as error:
        raise ConfigError(f"{name}: {error}. Correct the config, and try again.") from None


def parse_carried(document: Mapping[str, Any], name: object) -> dict[str, Any]:
    carried = document.get("carried") or {}
    if not isinstance(carried, dict) or not all(isinstance(section, dict) for section in carried.values()):
        raise CheckpointError(
            f"{name}: expected `carried` to hold a section for each format, found {carried!r:.80}. "
            "Restore that key from a copy of the file, or remove it."
        )
    if stated := {name: document[key] for key, name in _AT_THE_TOP.items() if document.get(key) is not None}:
        return {**carried, HUGGINGFACE_SECTION: {**carried.get(HUGGINGFACE_SECTION, {}), **stated}}
    return carried


def stored_document(config: ModelConfig, carried: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Return the content of `config.json`, with the keys that transformers needs."""
    hub = dict(carried.get(HUGGINGFACE_SECTION, {}))
    lifted = {key: hub.pop(name) for key, name in _AT_THE_TOP.items() if name in hub}
    header = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **_CLASSES, "dtype": dtype, **lifted}
    rest = {
        name: section
        for name, section in {**carried, HUGGINGFACE_SECTION: hub}.items()
        if section or name != HUGGINGFACE_SECTION
    }
    return {**header, **config.model_dump(), "carried": rest}


def write(checkpoint: Checkpoint) -> Output:
    def arrange(tensors: Weights, max_bytes: int) -> Files:
        text = dump_json(stored_document(checkpoint.config, checkpoint.carried, main_dtype(tensors)))
        return arrange_hub_layout(tensors, max_bytes, {CONFIG_FILE: text.encode(), SHIM_FILE: SHIM})

    return Output(checkpoint, checkpoint.draft(), checkpoint.tensors, arrange)


class NativeFormat(Format):
    config_files = (CONFIG_FILE,)
    config_words = ("model_type",)
    targets: Mapping[str, Target] = {MODEL_TYPE: Target("The native format, which holds any model.")}

    def detect(self, folder: Source, names: list[str]) -> bool:
        return CONFIG_FILE in names and read_document(folder / CONFIG_FILE).get("model_type") == MODEL_TYPE

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        path = folder / CONFIG_FILE
        document = read_document(path)
        config = parse_config(document, path)
        stored, used = read_hub_layout(folder)
        shapes = {name: spec.shape for name, spec in config.tensors().items()}
        trace = trace_native(config, str(path))
        tensors = unwrap(stored, list(shapes)[:1], trace.log, path)
        require_tensors(tensors, shapes, path)
        carried_files, dropped = side_files(folder, {CONFIG_FILE, SHIM_FILE, *used})
        return Checkpoint(
            origin=Origin(path=str(folder), format=MODEL_TYPE, era=str(document.get("format_version", FORMAT_VERSION))),
            config=config,
            tensors={name: tensors[name] for name in shapes},
            trace=trace,
            stored=stored,
            dropped=dropped,
            side_files=carried_files,
            carried=parse_carried(document, path),
        )

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        return write(checkpoint)
