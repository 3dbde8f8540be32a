"""Fast-LLM repeats its metadata in the header of each weight file, so a later edit of the metadata file shows."""

from collections.abc import Mapping
from typing import Any

from blockport.converters.core.display import setting
from blockport.converters.core.draft import Draft, jsonable, leaves
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.fast_llm.metadata import Metadata, header_document, is_metadata, parse_metadata
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, ConfigError

_UNSET = object()


def warn_of_edits(metadata: Metadata, header: Mapping[str, str], path: Source, log: ConversionLog) -> None:
    """Warn of each setting that decides how the model is read, and is not what the header of this file records."""
    try:
        document = header_document(dict(header), path)
        if not is_metadata(document):
            return
        saved = _settings(parse_metadata(document, path))
    except (CheckpointError, ConfigError):
        return  # Fast-LLM never reads the copy, so a damaged one must not stand in the way.
    current = _settings(metadata)
    edits = [
        f"{key} is {_show(now)}, but was {_show(before)}"
        for key in saved | current
        if (now := current.get(key, _UNSET)) != (before := saved.get(key, _UNSET))
    ]
    if edits:
        log.warn(
            f"{metadata.name} was changed after the weights were saved, as the header of {path.name} shows: "
            f"{'; '.join(edits)}. Like Fast-LLM, blockport uses the changed values. If they are not meant, "
            "put the old ones back."
        )


def _settings(metadata: Metadata) -> dict[str, Any]:
    model = Draft.of(jsonable(metadata.base_model), ConversionLog(metadata.name))
    others = {"fast_llm_version": metadata.version, "distributed.compute_dtype": metadata.compute_dtype}
    return {".".join(map(str, path)): leaf.value for path, leaf in leaves(model.tree)} | {
        key: value for key, value in others.items() if value is not None
    }


def _show(value: object) -> str:
    return "not set" if value is _UNSET else setting(value)
