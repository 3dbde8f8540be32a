"""blockport's own format holds any model, as a `config.json` and safetensors shards with the usual index."""

from collections.abc import Callable, Mapping
from typing import Any

from blockport.converters.containers.folder import arrange_hub_layout, main_dtype, read_hub_layout, side_files
from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.draft import Draft
from blockport.converters.core.format import Format, Target
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.option_names import option
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Files, Output
from blockport.converters.core.report import Origin
from blockport.converters.core.settings import trace_native
from blockport.converters.core.table import require_tensors
from blockport.converters.formats.wrappers import unwrap
from blockport.converters.io.documents import dump_json, read_document
from blockport.converters.io.source import Source
from blockport.model.config import ModelConfig
from blockport.model.document import (
    CLASSIFIER,
    CLASSIFIER_WEIGHT,
    CONFIG_FILE,
    FORMAT_VERSION,
    HUGGINGFACE_SECTION,
    MODEL_TYPE,
    SHIM,
    SHIM_FILE,
    TOKEN_KEYS,
    model_keys,
    parse_carried,
    parse_model,
    stored_document,
)

__all__ = [
    "CONFIG_FILE",
    "FORMAT_VERSION",
    "HUGGINGFACE_SECTION",
    "MODEL_TYPE",
    "SHIM_FILE",
    "TOKEN_KEYS",
    "NativeFormat",
    "parse_carried",
    "parse_config",
    "write",
]

_LONGEST_SHIM = 4096


def parse_config(document: Mapping[str, Any], name: object) -> ModelConfig:
    """Parse and resolve a config, whether blockport stored it or a person wrote it."""
    return parse_model(Draft.read(model_keys(document, name), ConversionLog(str(name))).plain(), name)


def interpret(
    folder: Source, path: Source, document: Mapping[str, Any], weights: Callable[[], tuple[Weights, list[str]]]
) -> Checkpoint:
    """Read a model from its config, and from a function that opens its tensors and names their files."""
    config = parse_config(document, path)
    stored, used = weights()
    shapes = {name: spec.shape for name, spec in config.tensors().items()}
    trace = trace_native(config, str(path))
    tensors = unwrap(stored, list(shapes)[:1], trace.log, path)
    carried_files, dropped = side_files(folder, {CONFIG_FILE, SHIM_FILE, *used})
    if document.get("architectures") == [CLASSIFIER] and CLASSIFIER_WEIGHT in tensors:
        reason = "blockport converts the language model, and not the classifier on top of it."
        trace.log.warn(f"Left out {CLASSIFIER_WEIGHT}. {reason}")
        dropped += (Dropped(CLASSIFIER_WEIGHT, reason, tensors[CLASSIFIER_WEIGHT]),)
        tensors = {name: tensor for name, tensor in tensors.items() if name != CLASSIFIER_WEIGHT}
    require_tensors(tensors, shapes, path)
    if (folder / SHIM_FILE).is_file() and (folder / SHIM_FILE).file().size > _LONGEST_SHIM:
        trace.log.note(f"This folder is standalone. An output of it is so only with {option('standalone')}.")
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


def write(checkpoint: Checkpoint) -> Output:
    def arrange(tensors: Weights, max_bytes: int) -> Files:
        text = dump_json(stored_document(checkpoint.config, checkpoint.carried, main_dtype(tensors)))
        return arrange_hub_layout(tensors, max_bytes, {CONFIG_FILE: text.encode(), SHIM_FILE: SHIM})

    return Output(checkpoint, checkpoint.draft(), checkpoint.tensors, arrange)


class NativeFormat(Format):
    config_files = (CONFIG_FILE,)
    config_words = ("model_type",)
    targets: Mapping[str, Target] = {
        MODEL_TYPE: Target(
            "The native format, which holds any model.",
            runs_in="transformers 4.57 or 5; its users will need blockport installed, unless it is standalone",
            standalone=True,
            vision=True,
        )
    }

    def detect(self, folder: Source, names: list[str]) -> bool:
        return CONFIG_FILE in names and read_document(folder / CONFIG_FILE).get("model_type") == MODEL_TYPE

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        path = folder / CONFIG_FILE

        def weights() -> tuple[Weights, list[str]]:
            contents, used = read_hub_layout(folder)
            return contents.tensors, used

        return interpret(folder, path, read_document(path), weights)

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        return write(checkpoint)
