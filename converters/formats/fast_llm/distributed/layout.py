"""This module works out how Fast-LLM divides a model's parameters among stages, groups and ranks."""

import math
from dataclasses import dataclass, replace
from typing import Self

from blockport.converters.core.draft import Draft
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.fast_llm.distributed.revisions import SSMS, Revision, Rules
from blockport.converters.formats.fast_llm.metadata import Metadata
from blockport.converters.formats.fast_llm.tensors import FastLLMTable, Parameter, Split, count_layers
from blockport.model.config import ModelConfig
from blockport.model.config.initialization import Shape

PAD_MULTIPLE = 32
MAX_RANKS = 1 << 16

_EMBEDDINGS_WEIGHT = 1000
"""In filling a stage, the embeddings count as this many layers, so they always end one."""


class IndivisibleError(Exception):
    pass


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    data: int = 1
    pipeline: int = 1
    pipeline_first: bool = False
    layers_per_stage: float = 1
    stages_per_rank: int = 1
    vocab_parallel: bool = True

    @classmethod
    def of(cls, metadata: Metadata, vocab_parallel: bool) -> Self:
        run = Draft.read(
            {"distributed": metadata.distributed, "multi_stage": metadata.multi_stage}, ConversionLog(metadata.name)
        )
        tensor, pipeline = run.count("distributed.tensor_parallel", 1), run.count("distributed.pipeline_parallel", 1)
        world = run.count("distributed.world_size", 1, 1, MAX_RANKS)
        if world % (tensor * pipeline):
            raise run.refuse(
                "distributed.world_size",
                f"expected a multiple of {tensor * pipeline}, found {world}",
                "Restore the value that the run saved",
            )
        return cls(
            tensor=tensor,
            data=world // (tensor * pipeline),
            pipeline=pipeline,
            pipeline_first=run.typed("distributed.pipeline_first", bool, False),
            layers_per_stage=run.typed("multi_stage.layers_per_stage", float, 1.0),
            stages_per_rank=run.count("multi_stage.stages_per_pipeline_stage", 1),
            vocab_parallel=vocab_parallel,
        )

    @property
    def world(self) -> int:
        return self.tensor * self.data * self.pipeline

    def rank(self, tensor: int, data: int, pipeline: int) -> int:
        outer = pipeline + self.pipeline * data if self.pipeline_first else data + self.data * pipeline
        return tensor + self.tensor * outer


@dataclass(frozen=True, slots=True)
class Member:
    """A member is a parameter as one tensor-parallel rank holds it."""

    parameter: Parameter
    shape: Shape
    split: Split | None
    offset: int
    """It counts values from the start of the group."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Group:
    """A group joins the trainable or the frozen parameters of a stage. It is padded, and each data rank has a slice."""

    members: tuple[Member, ...]
    frozen: bool
    slice_size: int

    @property
    def size(self) -> int:
        return self.members[-1].offset + self.members[-1].size


@dataclass(frozen=True)
class Stage:
    groups: tuple[Group, ...]
    owner: int
    """This is its pipeline rank."""
    holders: frozenset[int]
    """These pipeline ranks store it: its owner, and those that use a weight tied to it."""


@dataclass(frozen=True)
class Layout:
    parallelism: Parallelism
    table: FastLLMTable
    stages: tuple[Stage, ...]

    def groups(self, pipeline_rank: int, *, frozen: bool) -> list[tuple[Stage, Group]]:
        """List what a rank's file holds, in order. Adam's shards leave the frozen groups out."""
        held = (stage for stage in self.stages if pipeline_rank in stage.holders)
        return [(stage, group) for stage in held for group in stage.groups if frozen or not group.frozen]

    def shard_size(self, pipeline_rank: int, *, frozen: bool) -> int:
        return sum(group.slice_size for _, group in self.groups(pipeline_rank, frozen=frozen))


def _split(parameter: Parameter, parallelism: Parallelism, revision: Revision) -> Split | None:
    if parameter.owner in ("embeddings", "head"):
        return parameter.split if parallelism.tensor > 1 and parallelism.vocab_parallel else None
    return None if parameter.owner in SSMS and revision < Revision.PARALLEL_SSM else parameter.split


def _local_shape(parameter: Parameter, split: Split | None, ranks: int) -> Shape:
    if split is None:
        return parameter.shape
    if any(size % ranks for size in split.sections):
        raise IndivisibleError(f"{parameter.stored} cannot be divided among {ranks} tensor-parallel ranks")
    return tuple(size // ranks if axis == split.axis else size for axis, size in enumerate(parameter.shape))


def make_layout(config: ModelConfig, rules: Rules, parallelism: Parallelism) -> Layout:
    """Work out the layout that one revision of the code gives this model."""
    depth, heads = len(config.layout), config.prediction_heads
    stage_of = _stage_numbers(
        range(-count_layers(config.vision_encoder), depth + 2 * heads), parallelism.layers_per_stage
    )
    by_stage: list[dict[bool, list[Parameter]]] = [{False: [], True: []} for _ in range(max(stage_of.values()) + 1)]
    for parameter in rules.parameters():
        by_stage[stage_of[parameter.layer]][rules.is_frozen(parameter)].append(parameter)

    def order(parameter: Parameter) -> tuple[bool, bool, bool]:
        decays, split = rules.decays(parameter), bool(_split(parameter, parallelism, rules.revision))
        position_table = parameter.stored.endswith("position_embeddings_weight")
        reduced_over_sequence = not split and not (position_table and parallelism.vocab_parallel)
        return decays, decays == split, decays != reduced_over_sequence

    def group(parameters: list[Parameter], frozen: bool) -> Group:
        members, offset = [], 0
        for parameter in sorted(parameters, key=order):
            split = _split(parameter, parallelism, rules.revision) if parallelism.tensor > 1 else None
            members.append(Member(parameter, _local_shape(parameter, split, parallelism.tensor), split, offset))
            offset += members[-1].size
        return Group(tuple(members), frozen, -(-offset // (PAD_MULTIPLE * parallelism.data)) * PAD_MULTIPLE)

    stages = []
    for number, parts in enumerate(by_stage):
        owner = number // parallelism.stages_per_rank % parallelism.pipeline
        groups = tuple(group(parameters, frozen) for frozen, parameters in parts.items() if parameters)
        stages.append(Stage(groups, owner, frozenset([owner])))

    head_stages = [stage_of[depth + 1 + 2 * head] for head in range(heads)]
    tied = stage_of[0] if config.tied_embedding_weight else head_stages[0]
    stages[tied] = replace(stages[tied], holders=stages[tied].holders | {stages[head].owner for head in head_stages})
    return Layout(parallelism, rules.table, tuple(stages))


def _stage_numbers(layers: range, layers_per_stage: float) -> dict[int, int]:
    numbers, stage, filled = {}, 0, 0
    for layer in layers:
        numbers[layer] = stage
        filled += 1 if layer else _EMBEDDINGS_WEIGHT
        if filled >= layers_per_stage:
            stage, filled = stage + 1, 0
    return numbers
