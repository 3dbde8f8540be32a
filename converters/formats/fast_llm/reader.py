"""This module reads a Fast-LLM checkpoint folder."""

from typing import Any

from blockport.converters.containers.folder import read_files, side_files
from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft, jsonable
from blockport.converters.core.format import WHOLE_WITHOUT_OK
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import Origin
from blockport.converters.core.table import file_of
from blockport.converters.formats.fast_llm import named
from blockport.converters.formats.fast_llm.config_reading.read_config import Reading, read_config
from blockport.converters.formats.fast_llm.edits import warn_of_edits
from blockport.converters.formats.fast_llm.metadata import (
    CARRIED_KEY,
    METADATA_FILE,
    STATE_DICT_INDEX,
    WEIGHTS,
    Manifest,
    Metadata,
    is_unfinished,
    read_manifest,
)
from blockport.converters.formats.fast_llm.tensors import FastLLMTable, Spelling
from blockport.converters.formats.fast_llm.truncation import cut_short
from blockport.converters.formats.native import parse_carried
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError, ConfigError

_MERGED = "its LoRA adapters are merged into the weights, to which their moments do not belong"


def read(folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
    try:
        return _read(folder, names, options)
    except (CheckpointError, ConfigError):
        if cause := cut_short(folder, names):
            raise CheckpointError(cause) from None
        raise


def _read(folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
    manifest = read_manifest(folder, names)
    metadata, where = manifest.metadata, manifest.metadata.name
    if manifest.format == "distributed":
        # Only flat shards need this much code, and NumPy to look at their values.
        from blockport.converters.formats.fast_llm.distributed.reader import read_shards

        reading, table, shards, used = read_shards(folder, metadata, options.code_date)
    else:
        (shards, header), used = _named_shards(folder, manifest), manifest.files
        provenance = metadata.provenance(options.code_date, tensor_names=shards[WEIGHTS].keys())
        reading = read_config(metadata.base_model, provenance, ConversionLog(metadata.name))
        table = FastLLMTable(
            reading.config, Spelling.of(shards[WEIGHTS], provenance.legacy, provenance.heads_own_blocks)
        )
        warn_of_edits(metadata, header, folder / used[0], reading.trace.log)

    log = reading.trace.log
    if manifest.recovered:
        log.note(f"The metadata file is missing, so its copy in the header of {manifest.files[0]} was used.")
    if not metadata.lists_shards and (cause := cut_short(folder, names)):
        log.warn(cause)
    if is_unfinished(folder):
        log.warn(WHOLE_WITHOUT_OK)
    weights = named.merge_adapters(shards[WEIGHTS], reading, where)
    adapted = weights is not shards[WEIGHTS]
    optimizer_names = tuple(f"{name}/{shard}" for shard in shards if shard != WEIGHTS for name in shards[shard])
    carried_files, dropped = side_files(folder, {METADATA_FILE, STATE_DICT_INDEX, *used})
    return Checkpoint(
        origin=Origin(path=str(folder), format=manifest.format, era=reading.provenance.era),
        config=reading.config,
        tensors=named.to_native(weights, table, reading, where),
        trace=reading.trace,
        stored={f"{name}/{shard}": tensor for shard, tensors in shards.items() for name, tensor in tensors.items()},
        moments={
            shard: named.to_native(tensors, table, reading, where)
            for shard, tensors in shards.items()
            if shard != WEIGHTS and not adapted
        },
        optimizer_names=optimizer_names,
        why_no_moments=_MERGED if adapted and optimizer_names else None,
        dropped=dropped,
        side_files=carried_files,
        carried=carry(metadata, reading, keep_peft=False),
    )


def _named_shards(folder: Source, manifest: Manifest) -> tuple[dict[str, Weights], dict[str, str]]:
    """Return the tensors of each shard, and the metadata in the first file's header."""
    index = manifest.metadata.index
    shards: dict[str, Weights] = {shard: {} for shard in manifest.metadata.shards}
    contents = read_files(folder, manifest.files, index if isinstance(index, dict) else None)
    for key, tensor in contents.tensors.items():
        name, _, shard = key.rpartition("/")
        if shard not in shards:
            endings = " or ".join(f"/{shard}" for shard in shards)
            raise CheckpointError(
                f"{file_of(tensor, folder)}: expected tensor names that end in {endings}, found {key}. {ONE_SAVE}"
            )
        shards[shard][name] = tensor
    return shards, contents.metadata


def carry(metadata: Metadata, reading: Reading, *, keep_peft: bool) -> dict[str, Any]:
    """Return the settings that only Fast-LLM uses, and those that an earlier conversion stored for other formats."""
    extras, free_form = reading.extras, dict(metadata.free_form)
    if extras.get("peft.type") != "lora":
        extras.drop("peft", "The model has no adapters.")
    elif not keep_peft:
        extras.drop("peft", "The adapters are merged into the weights.")
    runtime = Draft.read({"distributed": metadata.distributed, "multi_stage": metadata.multi_stage}, extras.log)
    runtime.drop(runtime, "It describes the run that saved the checkpoint, and Fast-LLM discards it on loading.")
    earlier = parse_carried({"carried": free_form.pop("blockport", None)}, metadata.name)
    own = {"settings": extras.plain(), "compute_dtype": metadata.compute_dtype, "metadata": free_form}
    for key in ("distributed.training_dtype", "distributed.compute_dtype"):
        if key in extras.log.source:
            reading.trace.set("distributed.compute_dtype", metadata.compute_dtype, None, [key])
    return {**jsonable(earlier), CARRIED_KEY: jsonable(own)}
