"""Fast-LLM's exports hold its whole config in their metadata, with the settings that `config.json` has lost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from blockport.converters.containers.folder import INDEX_FILE
from blockport.converters.core.draft import Draft
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.fast_llm.config_reading.read_config import read_config
from blockport.converters.formats.fast_llm.metadata import parse_metadata, section
from blockport.converters.formats.fast_llm.reader import carry
from blockport.converters.io.documents import parse_value, read_document
from blockport.converters.io.source import Source
from blockport.model.config import ModelConfig

METADATA_KEY = "fast_llm_metadata"
_EXPORTED_KEY = "model_config"


@dataclass(frozen=True)
class Embedded:
    config: ModelConfig
    trace: Draft
    carried: dict[str, Any]
    edited: list[str]
    """Someone has changed these keys of `config.json` since the export."""


def read_embedded(
    folder: Source, header: Mapping[str, str], document: Mapping[str, Any], options: ReadOptions
) -> Embedded | None:
    where = f"{folder}: {METADATA_KEY}"
    stated: dict[str, Any] = {key: header[key] for key in (METADATA_KEY, _EXPORTED_KEY) if key in header}
    if not stated and (folder / INDEX_FILE).is_file():
        stated = section(read_document(folder / INDEX_FILE), "metadata", folder / INDEX_FILE)
    if METADATA_KEY not in stated:
        return None
    stated = {key: parse_value(text, where) if isinstance(text, str) else text for key, text in stated.items()}
    metadata = parse_metadata(section(stated, METADATA_KEY, where), where)
    reading = read_config(metadata.base_model, metadata.provenance(options.code_date), ConversionLog(where))
    edited = list(_edits(section(stated, _EXPORTED_KEY, where), document))
    return Embedded(reading.config, reading.trace, carry(metadata, reading, keep_peft=False), edited)


def _edits(exported: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in exported.items():
        now = current.get(key, value)
        if isinstance(value, dict) and isinstance(now, dict):
            yield from _edits(value, now, f"{prefix}{key}.")
        elif now != value and key not in ("architectures", "auto_map", "dtype", "torch_dtype"):
            yield f"{prefix}{key}"
