"""A plan says where every byte of an output will come from. It is made from headers alone."""

from dataclasses import dataclass

from blockport.converters.containers.registry import read_container
from blockport.converters.containers.safetensors import encode_header, in_file_order
from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.core.output import Files, Output
from blockport.converters.core.report import Check, TensorMove
from blockport.converters.formats import native, registry
from blockport.converters.formats.standalone import STANDALONE_RUNS_IN, check_standalone_target, with_standalone_code
from blockport.converters.formats.writing import make_output, reserved_names, runs_in, why_no_moments
from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.io.source import Source
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.tensors.coverage import Coverage
from blockport.converters.tensors.dtypes import BY_CODE, FLOAT32, WEIGHT_TYPES, DType
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.tasks import Content, content_size
from blockport.errors import CheckpointError, UsageError
from blockport.model.float32 import float32_tensors


@dataclass(frozen=True)
class Plan:
    output: Output
    tensors: Weights
    """These have their names in the target, and their final types."""
    files: Files
    side_files: dict[str, SourceFile]
    contents: dict[str, Content]
    runs_in: str | None

    @property
    def sizes(self) -> dict[str, int]:
        return {name: content_size(content) for name, content in self.contents.items()}

    def moves(self) -> list[TensorMove]:
        return [
            TensorMove(
                target=name,
                sources=tensor.sources(),
                operations=tensor.operations(),
                dtype=tensor.dtype.name,
                shape=list(tensor.shape),
            )
            for name, tensor in self.tensors.items()
        ]

    def source_files(self) -> set[SourceFile]:
        weights = {extent.file for tensor in self.tensors.values() for extent in tensor.extents()}
        return {*weights, *self.side_files.values(), *self.output.checkpoint.documents}


def make_plan(checkpoint: Checkpoint, options: ConvertOptions) -> Plan:
    keep = options.keep_optimizer or registry.format_of(options.to).targets[options.to].optimizer == "required"
    output = make_output(_require_moments(checkpoint, options) if keep else without_moments(checkpoint), options.to)
    tensors = output.tensors
    if options.dtype:
        if keep:
            raise UsageError(
                "Training continues from the stored types, so a dtype cannot go with the optimizer state. "
                f"Leave out {option('dtype')}."
            )
        tensors = _cast(tensors, WEIGHT_TYPES[options.dtype], output)
    files = output.arrange(tensors, options.max_shard_size)
    if options.standalone:
        check_standalone_target(options.to)
        files = with_standalone_code(files, output.checkpoint)

    contents: dict[str, Content] = {name: [data] for name, data in files.documents.items()}
    for name, shard in files.shards.items():
        ordered = in_file_order(shard.tensors)
        contents[name] = [encode_header(ordered, shard.metadata), *(tensor.node for tensor in ordered.values())]
    side_files, reserved = {}, {*files.reserved, *reserved_names(options.to)}
    for name, source in output.checkpoint.side_files.items():
        if (free := _free_name(name, {*contents, *reserved})) != name:
            output.checkpoint.log.note(f"The source's {name} is stored as {free}, since the target has its own.")
        file = side_files[free] = source.file()
        contents[free] = [LazyTensor.stored((file.size,), BY_CODE["U8"], Extent(file, 0, file.size, name)).node]
    return Plan(output, tensors, files, side_files, contents, _runs_in(output, files, options))


def _runs_in(output: Output, files: Files, options: ConvertOptions) -> str | None:
    if native.SHIM_FILE not in files.documents:
        return runs_in(options.to, output.settings.get("model_type", None))
    return STANDALONE_RUNS_IN if options.standalone else runs_in(options.to, native.MODEL_TYPE)


def _free_name(name: str, taken: set[str]) -> str:
    while name.partition("/")[0] in taken:
        name = f"source.{name}"
    return name


def without_moments(checkpoint: Checkpoint) -> Checkpoint:
    names = checkpoint.optimizer_names
    if not names:
        return checkpoint
    reason = f"Adam's state is carried only with {option('keep_optimizer')}."
    dropped = tuple(Dropped(name, reason, checkpoint.stored[name]) for name in names)
    checkpoint = checkpoint.fork()
    size = sum(checkpoint.stored[name].nbytes for name in names)
    checkpoint.log.note(f"Left behind the Adam moments ({size:,} bytes) and the optimizer's step count. {reason}")
    return checkpoint.replace(moments={}, dropped=checkpoint.dropped + dropped)


def _require_moments(checkpoint: Checkpoint, options: ConvertOptions) -> Checkpoint:
    if checkpoint.moments:
        return checkpoint
    cause = why_no_moments(checkpoint) or "it has none in a form that blockport reads"
    steps = [f"leave out {option('keep_optimizer')}"] * options.keep_optimizer
    if registry.format_of(options.to).targets[options.to].optimizer == "required":
        steps.append(f"choose a target other than {options.to}")
    raise UsageError(
        f"The optimizer state of {checkpoint.origin.path} cannot be kept: {cause}. "
        f"Convert the weights alone: {', and '.join(steps)}."
    )


def _cast(tensors: Weights, dtype: DType, output: Output) -> Weights:
    """Cast the tensors. A vector into which a setting was folded stays in float32, which keeps the fold exact.

    So does a tensor that transformers keeps. Every target stores those whole, so their expressions tell them apart.
    """
    kept = [name for name, tensor in tensors.items() if tensor.absorbs_a_setting and len(tensor.shape) == 1]
    kept = [name for name in kept if dtype != FLOAT32 and tensors[name].dtype == FLOAT32 and output.mixed_types]
    log = output.checkpoint.log
    if kept:
        log.note(f"{', '.join(kept)} absorbed a setting and stays in float32.")
    native, carried = output.checkpoint.tensors, output.checkpoint.carried
    nodes = {id(native[name].node) for name in float32_tensors(native, carried, output.settings.get("model_type"))}
    if wide := [
        name for name, each in tensors.items() if id(each.node) in nodes and dtype not in (FLOAT32, each.dtype)
    ]:
        log.note(f"Kept {some(wide)} in float32, as transformers does.")
    types = dict.fromkeys(tensors, dtype) | dict.fromkeys((*kept, *wide), FLOAT32)
    if narrowed := {
        str(each.dtype)
        for name, each in tensors.items()
        if each.dtype != types[name] and each.dtype.size >= types[name].size
    }:
        log.note(f"Cast from {' and '.join(sorted(narrowed))} to {dtype}, which rounds the weights.")
    return {name: tensor.cast(types[name]) for name, tensor in tensors.items()}


def check_plan(plan: Plan, *, edited: bool = False) -> Check:
    """Check that every byte of every source tensor is in the plan, or is dropped by name."""
    checkpoint = plan.output.checkpoint
    planned = [tensor for shard in plan.files.shards.values() for tensor in shard.tensors.values()]
    dropped = [item.tensor for item in checkpoint.dropped if item.tensor]
    covered = Coverage(extent for tensor in (*planned, *dropped) for extent in tensor.extents())
    for name, tensor in checkpoint.stored.items():
        if not all(covered.holds(extent) for extent in tensor.extents()):
            return Check(status="failed", detail=f"Part of {name} is neither in the output nor dropped by name.")
    detail = f"Every byte of the {len(checkpoint.stored)} source tensors is in the output"
    detail += f", apart from the {len(dropped)} tensors dropped by name" if dropped else ""
    if not edited and len(plan.tensors) != len(checkpoint.stored) - len(dropped):
        computed = "Combined with their adapter or scales" if checkpoint.adapter or checkpoint.widened else None
        detail += f". {computed or 'Joined or split as the target stores them'}, they make {len(plan.tensors)} tensors"
    return Check(status="passed", detail=f"{detail}.")


def check_written(plan: Plan, folder: Source, planned: Check) -> Check:
    """Finish the `tensors` check of a plan that has passed, by comparing the written headers with it."""
    for name, shard in plan.files.shards.items():
        try:
            found = read_container(folder / name).tensors
        except CheckpointError as error:
            return Check(status="failed", detail=str(error))
        if _outline(found) != _outline(shard.tensors):
            return Check(status="failed", detail=f"The header of {name} does not list the planned tensors.")
    return Check(status="passed", detail=f"{planned.detail.removesuffix('.')}, and the written headers match.")


def _outline(tensors: Weights) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
