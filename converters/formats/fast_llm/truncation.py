"""This module detects a metadata.yaml that was cut short. The rest is often valid YAML, so parsing does not tell."""

from blockport.converters.containers.registry import read_container
from blockport.converters.formats.fast_llm.metadata import (
    METADATA_FILE,
    header_document,
    is_metadata,
    parse_metadata,
    weight_files,
)
from blockport.converters.io.documents import parse_document, read_text
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, ConfigError


def cut_short(folder: Source, names: list[str]) -> str | None:
    """Compare the file's end with the weight files, and describe what it has lost, if anything."""
    path, found = folder / METADATA_FILE, weight_files(names)
    if METADATA_FILE not in names or found is None:
        return None
    files = found[1]
    try:
        text = read_text(path)
        document = parse_document(text[: text.rfind("\n") + 1], path)  # The last line may be a part of one.
        last = next(reversed(document), None)
        shards = document.pop("shards", None) or document.pop("state_shard_names", None) or []
        own, header = parse_metadata(document, path), read_container(folder / files[0]).metadata
        if not is_metadata(header):
            return None
        copy = parse_metadata(header_document(header, folder / files[0]), path)
        # Fast-LLM ends the file with `shards`, and blockport with `metadata`, which holds the index.
        if copy.lists_shards and shards in (copy.shards[:count] for count in range(len(copy.shards))):
            lost = "the end of `shards`"
        elif found[0] == "fast_llm" and last != "shards" and _unlisted(folder, files, own.index):
            lost = "the end of the index of tensors"
        elif copy.own_shards and "metadata" not in document:
            lost = "`metadata`"
        else:
            return None
    except (CheckpointError, ConfigError):
        return None
    return (
        f"{path} is cut short: it stops on line {len(text.splitlines())}, before {lost}. "
        f"Copy it again, or move it away, so that its copy in the header of {files[0]} is used."
    )


def _unlisted(folder: Source, files: list[str], index: object) -> bool:
    listed = index if isinstance(index, dict) else {}
    return any(key not in listed for name in files for key in read_container(folder / name).tensors)
