"""This module writes Fast-LLM's `fast_llm` checkpoint format, in which each tensor has a name."""

from typing import Any

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft
from blockport.converters.core.output import Files, Output, Shard, split_into_shards
from blockport.converters.formats.fast_llm.config_reading.vision import MULTIMODAL
from blockport.converters.formats.fast_llm.config_writing.write_config import Spelled, compute_dtype, write_config
from blockport.converters.formats.fast_llm.metadata import CARRIED_KEY, METADATA_FILE, WEIGHTS, section
from blockport.converters.formats.fast_llm.tensors import FastLLMTable, Spelling
from blockport.converters.formats.fast_llm.versions.dialects import SPLIT, V0_3, V0_4, Dialect
from blockport.converters.io.documents import dump_yaml
from blockport.model.config.vision import ENCODER

VERSIONS = {V0_4.name: "0.4.0", V0_3.name: "0.3.0", SPLIT.name: "0.2.0"}
_SPELLINGS = {
    V0_4.name: Spelling(),
    V0_3.name: Spelling(numbered=True),
    SPLIT.name: Spelling(numbered=True, attention="self_attn"),
}


def dtype_key(dialect: Dialect) -> str:
    return "training_dtype" if dialect is SPLIT else "compute_dtype"


def model_type(base_model: Draft) -> str:
    if ENCODER in base_model:
        return MULTIMODAL
    return "hybrid_ssm" if "hybrid_block_layout" in base_model else "gpt"


def describe(spelled: Spelled, dialect: Dialect) -> tuple[dict[str, Any], Draft]:
    """Return the metadata without its index, and the settings as the report lists them."""
    checkpoint, settings = spelled.checkpoint, spelled.base_model.copy()
    config: dict[str, Any] = {"type": model_type(settings), "base_model": settings.plain()}
    if dtype := compute_dtype(checkpoint):
        config["distributed"] = {dtype_key(dialect): dtype}
        settings.set(f"distributed.{dtype_key(dialect)}", dtype, None, checkpoint.trace.sources("distributed"))
    free_form = dict(section(checkpoint.carried.get(CARRIED_KEY, {}), "metadata", checkpoint.log.name))
    if not checkpoint.moments:
        free_form.pop("optimizer", None)
    if foreign := {key: value for key, value in checkpoint.carried.items() if key != CARRIED_KEY}:
        free_form["blockport"] = foreign
    metadata = {
        "fast_llm_version": VERSIONS[dialect.name],
        "model": config["type"],
        "format": "fast_llm",
        "shards": [WEIGHTS, *checkpoint.moments],
        "config": config,
        "metadata": free_form,
    }
    return metadata, settings


def header_copy(metadata: dict[str, Any]) -> dict[str, str]:
    """Like Fast-LLM, repeat the metadata in each header, from where a lost metadata file can be recovered."""
    return {key: value if isinstance(value, str) else dump_yaml(value) for key, value in metadata.items()}


def export(checkpoint: Checkpoint, table: FastLLMTable) -> Weights:
    assert not table.unlinked(), f"The Fast-LLM table has no place for {table.unlinked()}."
    shards = {WEIGHTS: checkpoint.tensors, **checkpoint.moments}
    return {
        f"{name}/{shard}": tensor for shard, tensors in shards.items() for name, tensor in table.export(tensors).items()
    }


def write(checkpoint: Checkpoint, dialect: Dialect) -> Output:
    spelled = write_config(checkpoint, dialect)
    metadata, settings = describe(spelled, dialect)
    if checkpoint.moments:
        checkpoint.log.note(
            "The Adam moments and the step count are in the output, but Fast-LLM's trainer resets its optimizer "
            "when it starts from a `pretrained` model. To resume a run in 0.4, convert to `fast-llm-resume`."
        )

    def arrange(tensors: Weights, max_bytes: int) -> Files:
        header = header_copy(metadata)
        shards = {
            f"model_{number}.safetensors": Shard(run, header)
            for number, run in enumerate(split_into_shards(tensors, max_bytes))
        }
        index = {key: name for name, shard in shards.items() for key in shard.tensors}
        text = dump_yaml({**metadata, "metadata": {**metadata["metadata"], "state_index": index}})
        return Files(shards, {METADATA_FILE: text.encode(), "ok": b""})

    table = FastLLMTable(spelled.checkpoint.config, _SPELLINGS[dialect.name])
    return Output(spelled.checkpoint, settings, export(spelled.checkpoint, table), arrange)
