"""This module opens an iteration in either layout: `torch_dist`, or the legacy `torch` with a file for each rank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from blockport.converters.containers.pytorch.distributed import DistributedSave
from blockport.converters.containers.pytorch.pickles import Record
from blockport.converters.containers.pytorch.saved import Saved, is_tensor_name
from blockport.converters.core.checkpoint import Weights
from blockport.converters.formats.megatron.format import (
    BACKEND_FILE,
    COMMON_FILE,
    RANK_FILE,
    RANK_FOLDER,
    RUN_CONFIG,
    backend_of,
)
from blockport.converters.formats.megatron.settings import Settings, from_args, from_run_config
from blockport.converters.formats.megatron.tensors import EXPERTS, LAYERS, Shard
from blockport.converters.formats.wrappers import without_marks
from blockport.converters.io.files import COPY_AGAIN, ONE_SAVE
from blockport.converters.io.source import Source
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Stored
from blockport.errors import CheckpointError
from blockport.model.config.mlp import MAX_EXPERTS
from blockport.model.config.model import MAX_BLOCKS

_COMMON_OBJECT = "common_state/shard_0_1"
_TRAINING_STATE = re.compile(r"(chained_[0-9]+\.)?optimizer|opt_param_scheduler|rng_state|rerun_state_machine\w*")
_NUMBERED = re.compile(r"decoder\.layers\.([0-9]{1,9})\.(.*)")
_RANKS_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.([0-9]{1,9})\.(.*)|(linear_fc[12]\.[a-z]+)([0-9]{1,9}))")


@dataclass(frozen=True)
class Iteration:
    layout: str
    settings: Settings
    stored: Weights
    shards: list[Shard]
    training_state: list[str]
    """These are the names of the optimizer and the like, whose values are never opened."""
    files: list[str]


def open_distributed(folder: Source, names: list[str]) -> Iteration:
    if b'"zarr"' in backend_of(folder):
        raise CheckpointError(
            f"{folder}: expected the layout torch_dist or torch, found zarr. "
            "Have Megatron-LM save it anew, with --ckpt-convert-format torch_dist."
        )
    save = DistributedSave(folder)
    common, where = None, folder
    if COMMON_FILE in names:
        common = Saved.open(where := folder / COMMON_FILE).value
    elif _COMMON_OBJECT in save.object_names:
        match save.open_object(_COMMON_OBJECT).value:
            case [common]:
                pass
    if (settings := _args(common, where)) is None:
        if RUN_CONFIG not in names:
            raise CheckpointError(
                f"{folder}: expected the trainer's `args` in {COMMON_FILE}, or a {RUN_CONFIG}, found neither. "
                "Copy the whole folder of the iteration."
            )
        settings = from_run_config(folder / RUN_CONFIG)
    state = {name: _TRAINING_STATE.match(name) for name in (*save.tensor_names, *save.object_names)}
    stored = save.tensors(name for name in save.tensor_names if not state[name] and "._extra_state" not in name)
    shards = [shard for name, tensor in stored.items() for shard in _unstack(without_marks(name), tensor, folder)]
    left = dict.fromkeys(found[0] for found in state.values() if found)
    return Iteration("torch_dist", settings, stored, shards, [*left], [*save.files, COMMON_FILE, BACKEND_FILE])


def _args(common: object, where: Source) -> Settings | None:
    match common:
        case {"args": Record(state=dict(values))}:
            return from_args(values, where)
    return None


def _unstack(name: str, tensor: LazyTensor, where: Source) -> Iterator[Shard]:
    """Where layers or experts are all alike, `torch_dist` stacks them along a first axis and gives them no number."""
    for prefix, most in ((LAYERS, MAX_BLOCKS), (EXPERTS, MAX_EXPERTS)):
        before, found, after = name.partition(prefix)
        if found and not after[:1].isdigit():
            if len(tensor.shape) < 2 or not tensor.size or tensor.shape[0] > most:
                raise CheckpointError(f"{where}: expected {name} as a stack, found {list(tensor.shape)}. {ONE_SAVE}")
            for index in range(tensor.shape[0]):
                one = tensor.rows(index, 1)
                one = one.transpose() if len(tensor.shape) == 2 else one
                yield from _unstack(f"{before}{prefix}{index}.{after}", one.reshape(tensor.shape[1:]), where)
            return
    yield Shard(name, tensor)


@dataclass(frozen=True, order=True)
class _Rank:
    stage: int
    expert: int
    tensor: int
    file: str


def open_legacy(folder: Source, names: list[str]) -> Iteration:
    places = {f"{name}/{RANK_FILE}": found for name in names if (found := RANK_FOLDER.fullmatch(name))}
    files = [*places] or [RANK_FILE]  # An upload drops the folder of a lone rank, since it encloses all the files.
    saves = {file: Saved.open(folder / file) for file in files}
    first = saves[files[0]].value
    if (settings := _args(first, folder / files[0])) is None:
        raise CheckpointError(f"{folder / files[0]}: expected the trainer's `args`, found none. {COPY_AGAIN}")
    if len({_step(each.value) for each in saves.values()}) > 1:
        raise CheckpointError(f"{folder}: expected the ranks of one iteration, found those of several. {ONE_SAVE}")
    ranks = sorted(_rank(file, places.get(file), settings) for file in files)
    _require_every_rank(ranks, settings, folder)
    per_rank = (settings.optional("num_moe_experts", int) or 0) // settings.count("expert_model_parallel_size", 1)

    stored: Weights = {}
    stages: dict[tuple[int, int], list[tuple[_Rank, str, LazyTensor]]] = {}
    for rank in ranks:
        for chunk, name, value in _entries(saves[rank.file], folder / rank.file):
            label = f"{rank.file.removesuffix(RANK_FILE)}{'' if chunk is None else f'model{chunk}.'}{name}"
            stored[label] = saves[rank.file].tensor(label, value)
            stages.setdefault((chunk or 0, rank.stage), []).append((rank, without_marks(name), stored[label]))
    # Each stage numbers its layers from 0. A virtual pipeline goes through all the stages once for each chunk.
    shards, start = [], 0
    for _, entries in sorted(stages.items()):
        depth = 0
        for rank, name, tensor in entries:
            if not (layer := _NUMBERED.fullmatch(name)):
                shards.append(Shard(name, tensor, rank.tensor))
                continue
            depth, prefix = max(depth, int(layer[1]) + 1), f"{LAYERS}{start + int(layer[1])}."
            parts = _number_experts(layer[2], tensor, rank.expert * per_rank, per_rank)
            shards += (Shard(prefix + part, each, rank.tensor) for part, each in parts)
        start += depth
    state = [name for name in first if isinstance(name, str) and _TRAINING_STATE.fullmatch(name)]
    return Iteration("torch", settings, stored, shards, state, files)


def _step(value: object) -> int | None:
    return step if isinstance(value, dict) and isinstance(step := value.get("iteration"), int) else None


def _rank(file: str, found: re.Match[str] | None, settings: Settings) -> _Rank:
    """A folder's name has the pipeline stage only if there are several, and then the expert rank likewise."""
    tensor, *others = map(int, (found[1] + found[2]).split("_")) if found else (0,)
    stage = others.pop(0) if others and settings.count("pipeline_model_parallel_size", 1) > 1 else 0
    return _Rank(stage, others[0] if others else 0, tensor, file)


def _require_every_rank(ranks: list[_Rank], settings: Settings, folder: Source) -> None:
    for kind, field in (("tensor", "tensor"), ("pipeline", "stage"), ("expert", "expert")):
        size, found = settings.count(f"{kind}_model_parallel_size", 1), {getattr(rank, field) for rank in ranks}
        if len(found) != size or max(found) >= size:
            raise CheckpointError(
                f"{folder}: expected an mp_rank folder for each of {size:,} {kind}-parallel ranks, "
                f"found ranks {sorted(found)!s:.200}. {ONE_SAVE}"
            )


def _entries(saved: Saved, where: Source) -> Iterator[tuple[int | None, str, Any]]:
    """Yield the model's tensors, each with the number of its chunk in a virtual pipeline."""
    keys = saved.value if isinstance(saved.value, dict) else ()
    chunks = [found for key in keys if isinstance(key, str) and (found := re.fullmatch("model([0-9]{0,4})", key))]
    models = [saved.value[found[0]] for found in chunks]
    distinct = len(set(map(id, models))) == len(models)
    if not models or not distinct or not all(isinstance(m, dict) and all(map(is_tensor_name, m)) for m in models):
        raise CheckpointError(f"{where}: expected tensors by name under `model`, found something else. {COPY_AGAIN}")
    for found, model in zip(chunks, models, strict=True):
        if "language_model" in model:
            raise CheckpointError(
                f"{where}: expected a model of Megatron Core, found an older one (use_legacy_models). "
                "Bring it to Megatron Core with Megatron-LM's tools/checkpoint/convert.py."
            )
        for name, value in model.items():
            if value is not None and "._extra_state" not in name:
                yield int(found[1]) if found[1] else None, name, value


def _number_experts(name: str, tensor: LazyTensor, first: int, count: int) -> list[tuple[str, LazyTensor]]:
    """Give a rank's experts their numbers in the whole model, whichever of three modules held them."""
    if found := _RANKS_EXPERT.fullmatch(name):
        return [(f"{EXPERTS}{first + int(found[1] or found[4])}.{found[2] or found[3]}", tensor)]
    if name in ("mlp.experts.weight1", "mlp.experts.weight2") and len(tensor.shape) == 2 and 0 < count <= MAX_EXPERTS:
        # The old grouped module views its matrix as [experts, inputs, outputs], whatever shape it stores.
        rows, columns = tensor.shape
        whole, inputs = (columns, rows) if name.endswith("1") else (rows, rows // count)
        if tensor.size and whole % count == 0 and isinstance(tensor.node, Stored):
            blocks = tensor.reshape((count * inputs, tensor.size // (count * inputs))).split([inputs] * count)
            layer = f"linear_fc{name[-1]}.weight"
            return [(f"{EXPERTS}{first + index}.{layer}", each.transpose()) for index, each in enumerate(blocks)]
    return [(name, tensor)]
