"""This module writes what Fast-LLM 0.4's trainer resumes from: flat shards with the Adam state and the step count."""

import math
from dataclasses import replace

from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.output import Files, Output, Shard, UnfitError
from blockport.converters.formats.fast_llm.config_writing.write_config import write_config
from blockport.converters.formats.fast_llm.distributed.layout import MAX_RANKS, Layout, Parallelism, make_layout
from blockport.converters.formats.fast_llm.distributed.revisions import Revision, Rules
from blockport.converters.formats.fast_llm.metadata import METADATA_FILE, OWN_SHARDS_KEY, WEIGHTS
from blockport.converters.formats.fast_llm.versions.dialects import V0_4
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.writer import describe, export, header_copy
from blockport.converters.io.documents import dump_yaml
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor, flatten


def write_resumable(checkpoint: Checkpoint) -> Output:
    spelled = write_config(checkpoint, V0_4)
    metadata, settings = describe(spelled, V0_4)
    step = metadata["metadata"].get("completed_steps")
    if type(step) is not int or "optimizer" not in metadata["metadata"]:
        raise UnfitError(["its metadata lacks the `completed_steps` and `optimizer` entries that a trainer writes"])
    metadata["metadata"][OWN_SHARDS_KEY] = 1
    checkpoint, config = spelled.checkpoint, spelled.checkpoint.config
    checkpoint.log.note(
        f"To resume, make this folder <run.experiment_dir>/checkpoint/{step} and start Fast-LLM 0.4, of 2026-06-19 or "
        "later, with the migrated training config. It may use any number of GPUs and any parallelism."
    )
    rules = Rules(Revision.DECAY_REORDERED, config, Provenance(checkpoint.log.name, era="0.4"), settings.new())
    tensors = {name: tensor.cast(FLOAT32) for name, tensor in export(checkpoint, rules.table).items()}
    frozen = {parameter.stored for parameter in rules.parameters() if rules.is_frozen(parameter)}
    idle = [f"{name}/{shard}" for name in frozen for shard in checkpoint.moments]
    dropped = tuple(Dropped(name, "A frozen parameter has no Adam state.", tensors.pop(name)) for name in sorted(idle))

    def arrange(tensors: Weights, max_bytes: int) -> Files:
        # The trainer loads each file whole onto a GPU, so small files stand in for many data-parallel ranks.
        ranks = min(math.ceil(sum(tensor.nbytes for tensor in tensors.values()) / max_bytes), MAX_RANKS)
        parallelism = Parallelism(data=ranks, vocab_parallel=settings.get("embeddings.vocab_parallel", True))
        layout = make_layout(config, rules, parallelism)

        def of_rank(rank: int) -> dict[str, object]:
            place = {"world_size": ranks, "local_world_size": 1, "rank": rank}
            distributed = {**metadata["config"].get("distributed", {}), **place}
            return {**metadata, "format": "distributed", "config": {**metadata["config"], "distributed": distributed}}

        shards = {
            f"rank_{rank}.safetensors": Shard(
                {f"{shard}_shard": _flat_shard(layout, tensors, shard, rank) for shard in metadata["shards"]},
                header_copy(of_rank(rank)),
            )
            for rank in range(ranks)
        }
        return Files(shards, {METADATA_FILE: dump_yaml(of_rank(0)).encode(), "ok": b""})

    return Output(replace(checkpoint, dropped=checkpoint.dropped + dropped), settings, tensors, arrange)


def _flat_shard(layout: Layout, tensors: Weights, shard: str, rank: int) -> LazyTensor:
    slices = []
    for _, group in layout.groups(0, frozen=shard == WEIGHTS):
        parts = [tensors[f"{member.parameter.stored}/{shard}"] for member in group.members]
        padding = LazyTensor.constant((group.slice_size * layout.parallelism.data - group.size,), FLOAT32)
        slices.append(flatten([*parts, padding], rank * group.slice_size, group.slice_size))
    return flatten(slices, 0, sum(each.size for each in slices)) if slices else LazyTensor.constant((0,), FLOAT32)
