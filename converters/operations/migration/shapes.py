"""This module tells which kind of document a config is, and finds the model section in it."""

from dataclasses import dataclass
from typing import Any, Literal

from blockport.converters.core.options import RevisionOptions
from blockport.converters.formats import native
from blockport.converters.formats.fast_llm.metadata import Metadata, is_metadata, parse_metadata, section
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.errors import ConfigError

Kind = Literal["training", "model", "base_model", "metadata", "native"]

_TRAINING_SECTIONS = {"model", "training", "batch", "data", "optimizer", "pretrained", "run", "schedule"}
_MODEL_SECTIONS = {"base_model", "distributed", "multi_stage"}


@dataclass(frozen=True)
class Source:
    kind: Kind
    document: dict[str, Any]
    model: Metadata
    """This is the model section, whichever kind of document held it."""
    prefix: str
    """This is the dotted path of the model section, such as `model.`."""
    partial: bool = False

    def provenance(self, options: RevisionOptions) -> Provenance:
        index = self.model.index
        names = {str(key).rpartition("/")[0] for key in index} if isinstance(index, dict) and index else None
        provenance = self.model.provenance(
            options.code_date, tensor_names=names, written_by_fast_llm=self.kind == "metadata", partial=self.partial
        )
        if (
            self.kind == "training"
            and isinstance(data := self.document.get("data"), dict)
            and "micro_batch_size" in data
        ):
            provenance.since(eras.VERSION_0_4)
        return provenance


def is_partial(document: dict[str, Any], *, has_pretrained: bool = False) -> bool:
    """Return whether the config takes its architecture from a checkpoint, which `has_pretrained` says it will name."""
    pretrained = document.get("pretrained") or {}
    return (
        isinstance(pretrained, dict)
        and (has_pretrained or bool(pretrained.get("path")))
        and pretrained.get("load_config") not in ("none", False)
    )


def identify(document: dict[str, Any], name: str, *, has_pretrained: bool = False) -> Source:
    def model_section(model: dict[str, Any]) -> Metadata:
        if unknown := [key for key in model if key not in {*_MODEL_SECTIONS, "type"}]:
            raise ConfigError(
                f"{name}: expected only {', '.join(sorted(_MODEL_SECTIONS))} and type in the model section, "
                f"found `{unknown[0]}`. Correct that key, or move it into the section that it belongs to."
            )
        return parse_metadata({"config": {"base_model": None, **model}}, name)

    if document.get("model_type") == native.MODEL_TYPE or "blocks" in document:
        return Source("native", document, model_section({}), "", is_partial(document))
    if "model_type" in document:
        raise ConfigError(
            f"{name}: expected a Fast-LLM or native config, found a Hugging Face one. "
            "Run `blockport convert` on its folder."
        )
    if "weight_map" in document:
        return Source(
            "metadata",
            document,
            parse_metadata(section(document, "metadata", name), name, document["weight_map"]),
            "config.",
        )
    if is_metadata(document):
        return Source("metadata", document, parse_metadata(document, name), "config.")
    if _TRAINING_SECTIONS & document.keys():
        partial = is_partial(document, has_pretrained=has_pretrained)
        if "model" not in document and not partial:
            raise ConfigError(
                f"{name}: expected a training config with a `model` section, found none. "
                "Add that section, or migrate the file that has it."
            )
        return Source("training", document, model_section(section(document, "model", name)), "model.", partial)
    if _MODEL_SECTIONS & document.keys():
        return Source("model", document, model_section(document), "")
    if not document:
        raise ConfigError(f"{name}: expected a config, found no keys. Give a file that describes a model.")
    return Source("base_model", document, model_section({"base_model": document}), "")
