"""This module reads the metadata of a Fast-LLM checkpoint of any age, and gives its keys their newest names."""

import re
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from blockport.converters.containers.folder import index_files
from blockport.converters.containers.registry import read_container
from blockport.converters.core.options import dtype_name
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.io.documents import parse_value, read_document
from blockport.converters.io.files import COPY_AGAIN
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError

METADATA_FILE = "metadata.yaml"
STATE_DICT_INDEX = "state_dict.safetensors.index.json"
CARRIED_KEY = "fast_llm"
OWN_SHARDS_KEY = "blockport_shards"
"""This key of `metadata` marks flat shards that blockport wrote, whose layout is therefore known."""
WEIGHTS = "weights"
MOMENTS = ("exp_avgs", "exp_avgs_sq")

_WEIGHT_FILES = {
    "distributed": re.compile(r"rank_\d+\.safetensors"),
    "state_dict": re.compile(r"state_dict(_\d+)+\.safetensors"),
    "fast_llm": re.compile(r"model(_\d+)+\.safetensors"),
}
_OLD_NAMES = {
    "checkpoint_type": "format",
    "checkpoint_version": "fast_llm_version",
    "fast_llm_config": "config",
    "state_shard_names": "shards",
}
_FLAT_SECTIONS = {
    "model_config": "base_model",
    "distributed_config": "distributed",
    "multi_stage_config": "multi_stage",
}


@dataclass(frozen=True)
class Metadata:
    name: str
    version: str | None
    model_type: str | None
    base_model: dict[str, Any]
    distributed: dict[str, Any]
    multi_stage: dict[str, Any]
    shards: list[str]
    free_form: dict[str, Any]
    index: object = None
    names_its_type: bool = True
    """`config.type` has been written since mid-June 2025, and for hybrids since July."""
    own_shards: bool = False
    lists_shards: bool = True

    @property
    def compute_dtype(self) -> str | None:
        stated = self.distributed.get("compute_dtype") or self.distributed.get("training_dtype")
        return None if stated is None else dtype_name(stated)

    def provenance(self, code_date: date | None, **known: Any) -> Provenance:
        half_precision = self.compute_dtype in ("bfloat16", "float16")
        provenance = Provenance(self.name, code_date, self.version, self.model_type, half_precision, **known)
        if provenance.written_by_fast_llm and not self.names_its_type and (self.version or "").startswith("0.2"):
            provenance.until(eras.GROUPED_MAMBA if self.model_type == "hybrid_ssm" else eras.HEADS_NUMBERED)
        return provenance


@dataclass(frozen=True)
class Manifest:
    """This says which of Fast-LLM's formats a folder is in, and holds its metadata."""

    format: str
    metadata: Metadata
    files: list[str] = field(default_factory=list)
    """These are the weight files, unless they hold flat shards."""
    recovered: bool = False


def is_metadata(document: dict[str, Any]) -> bool:
    return any(key in document for key in ("fast_llm_version", "checkpoint_version", "model_config", "fast_llm_config"))


def section(document: dict[str, Any], key: str, name: object) -> dict[str, Any]:
    value = document.get(key)
    if value is not None and not isinstance(value, dict):
        raise CheckpointError(f"{name}: expected `{key}` to be a section of keys, found {value!r:.80}. {COPY_AGAIN}")
    return value or {}


def parse_metadata(document: dict[str, Any], name: object, index: object = None) -> Metadata:
    document = {_OLD_NAMES.get(key, key): value for key, value in document.items()}
    config = section(document, "config", name)
    config = config or {new: document[old] for old, new in _FLAT_SECTIONS.items() if old in document}
    if "base_model" not in config:
        found = ", ".join(map(str, config or document)) or "no keys"
        raise CheckpointError(
            f"{name}: expected Fast-LLM metadata with `config.base_model`, found only {found:.200}. "
            f"The file may be cut short. {COPY_AGAIN}"
        )
    shards = document.get("shards", [WEIGHTS])
    if shards not in ([WEIGHTS], [WEIGHTS, *MOMENTS]):
        raise CheckpointError(
            f"{name}: expected the shard {WEIGHTS}, alone or with Adam's two, found {shards!r:.80}. "
            f"The file may be cut short. {COPY_AGAIN}"
        )
    free_form = dict(section(document, "metadata", name))
    index, own_shards = free_form.pop("state_index", index), free_form.pop(OWN_SHARDS_KEY, None) == 1
    version, model_type = document.get("fast_llm_version"), document.get("model") or config.get("type")
    if version is not None and not re.fullmatch(r"0(\.[0-4](\D.*)?)?", str(version)):
        raise CheckpointError(
            f"{name}: expected a fast_llm_version up to 0.4, found {version!r:.40}. "
            "Look for a newer blockport, or export the model from Fast-LLM in a Hugging Face format."
        )
    return Metadata(
        name=str(name),
        version=None if version is None else str(version),
        model_type=None if model_type is None else str(model_type),
        base_model=section(config, "base_model", name),
        distributed=section(config, "distributed", name),
        multi_stage=section(config, "multi_stage", name),
        shards=shards,
        free_form=free_form,
        index=index,
        names_its_type="type" in config,
        own_shards=own_shards,
        lists_shards=document.get("shards") is not None,
    )


def is_unfinished(folder: Source) -> bool:
    """Tell whether this is a trainer's `checkpoint/<step>` or `export/<format>/<step>` without its final `ok` file."""
    if folder.local is None:
        return False
    parents = [parent.name for parent in folder.local.absolute().parents[:2]]
    if not folder.name.isdigit() or not ("export" in parents or parents[:1] in (["checkpoint"], ["checkpoints"])):
        return False
    # Others use such paths too: a batch, which mirrors them, and trainers that save Hugging Face folders.
    signs = ["ok", REPORT_FILE] + ([] if "export" in parents else ["config.json"])
    return not any((folder / name).is_file() for name in signs)


def weight_files(names: list[str]) -> tuple[str, list[str]] | None:
    """Return the format that these file names belong to, and its weight files."""
    for kind, pattern in _WEIGHT_FILES.items():
        if found := sorted(name for name in names if pattern.fullmatch(name)):
            return kind, found
    return None


def header_document(header: dict[str, str], path: Source) -> dict[str, Any]:
    """Parse a weight file's copy of the metadata, in which each section is YAML text."""
    return {key: text if "version" in key else parse_value(text, path) for key, text in header.items()}


def read_manifest(folder: Source, names: list[str]) -> Manifest:
    """Read the metadata. The files decide the format, since the oldest metadata always says `distributed`."""
    found = weight_files(names)
    if STATE_DICT_INDEX in names:
        path = folder / STATE_DICT_INDEX
        document = read_document(path)
        metadata = parse_metadata(section(document, "metadata", path), path, document.get("weight_map"))
        return Manifest("state_dict", metadata, index_files(metadata.index, path))
    if METADATA_FILE in names:
        path = folder / METADATA_FILE
        document = read_document(path)
        metadata = parse_metadata(document, path)
        says_distributed = document.get("format", document.get("checkpoint_type")) == "distributed"
        if metadata.index is None and (says_distributed or (found and found[0] == "distributed")):
            return Manifest("distributed", metadata)
        files = index_files(metadata.index, path)
        if partial := [name for name in files if name not in names and not name.endswith(".safetensors")]:
            raise CheckpointError(
                f"{path} is cut short: its index has {partial[0]!r} in place of a weight file's name. {COPY_AGAIN}"
            )
        return Manifest("fast_llm", metadata, files)
    assert found is not None
    kind, files = found
    path = folder / files[0]
    document = header_document(read_container(path).metadata, path)
    if not is_metadata(document):
        raise CheckpointError(
            f"{folder / METADATA_FILE}: expected this file, but it is missing, and {files[0]} holds no copy of it. "
            f"{COPY_AGAIN}"
        )
    return Manifest(kind, parse_metadata(document, path), files, recovered=True)
