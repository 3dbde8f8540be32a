"""This module sorts the tensors of an adapter, and adds each low-rank update to the weight that it belongs to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from blockport.converters.containers.folder import ADAPTER_CONFIG
from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.display import some
from blockport.converters.core.table import Table, require_tensors
from blockport.converters.formats.huggingface.lora.config import MERGE_WITH_PEFT, LoraConfig
from blockport.converters.formats.wrappers import without_marks
from blockport.converters.io.source import Source
from blockport.converters.rewrites.common import OUTPUT, WORDS
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor, concatenate
from blockport.errors import CheckpointError

_FACTOR = re.compile(r"(?P<module>.+)\.(?P<factor>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB])")
_OTHER_MODEL = "Check that the adapter was trained on this very model."


@dataclass
class Update:
    """An update is the factors that PEFT keeps for one layer."""

    module: str
    depth: int
    """Several parameters of one module get wrappers around each other, and this many lie outside this one."""
    factors: Weights = field(default_factory=dict)


def sort_tensors(stored: Weights, file: Source) -> tuple[list[Update], Weights]:
    """Divide the adapter's tensors into low-rank updates, and whole tensors that replace the model's."""
    updates: dict[tuple[str, int], Update] = {}
    saved: Weights = {}
    for key, tensor in stored.items():
        name, into = without_marks(key).removeprefix("base_model.model."), saved
        if match := _FACTOR.fullmatch(name):
            place = match["module"], key.count(".base_layer")
            name, into = match["factor"], updates.setdefault(place, Update(*place)).factors
        if name in into:
            raise CheckpointError(f"{file}: expected each tensor once, found {key} twice. Save the adapter again.")
        into[name] = tensor
    if not stored:
        raise CheckpointError(
            f"{file}: expected the adapter's tensors, found none. A sharded trainer saves such a file if it does not "
            "gather the weights first. Save the adapter again."
        )
    return list(updates.values()), saved


def check_saved(saved: Weights, table: Table, file: Source) -> None:
    if unknown := [name for name in saved if name not in table.links]:
        raise CheckpointError(
            f"{file}: expected only LoRA factors and tensors that the model has, found {some(unknown)}. {_OTHER_MODEL}"
        )
    _require(saved, {name: table.links[name].shape for name in saved}, file)


def _require(tensors: Weights, shapes: dict[str, tuple[int, ...]], file: Source) -> None:
    for name in shapes:
        if name in tensors and tensors[name].shape != shapes[name]:
            raise CheckpointError(
                f"{file}: expected {name} of shape {list(shapes[name])}, found {list(tensors[name].shape)}. "
                f"{_OTHER_MODEL} Check too that {ADAPTER_CONFIG} belongs to these weights."
            )
    require_tensors(tensors, shapes, file)


def target_of(update: Update, updates: list[Update], table: Table, lora: LoraConfig, file: Source) -> str:
    """Return the name of the tensor that an update belongs to."""
    name = f"{update.module}.weight"
    if name in table.links and not update.depth:
        chosen = lora.adapts_module(update.module) or lora.adapts_parameter(name)
        if chosen or (lora.ensure_weight_tying and table.links[name].pieces[0].name in (WORDS, OUTPUT)):
            return name
        raise CheckpointError(
            f"{file}: expected factors only for the modules that {ADAPTER_CONFIG} targets, found some for "
            f"{update.module}, which PEFT would ignore. Use the config that was saved with these weights."
        )
    # PEFT wraps a module's parameters in their order, so the last has the outermost wrapper.
    inside = [name for name in table.links if name.rpartition(".")[0] == update.module and lora.adapts_parameter(name)]
    if update.depth < len(inside) == sum(each.module == update.module for each in updates):
        return inside[-1 - update.depth]
    raise CheckpointError(
        f"{file}: expected factors only for layers that the model has, found some for {update.module}. {_OTHER_MODEL}"
    )


def apply_update(
    update: Update, name: str, tensors: Mapping[str, LazyTensor], table: Table, lora: LoraConfig, file: Source
) -> Weights:
    """Return the weight plus the scaled product of the factors, and the bias too if the update has one."""
    base, link = tensors[name], table.links[name]
    is_parameter = lora.adapts_parameter(name)
    key = name if is_parameter else update.module
    rank, scale = lora.rank(key), lora.scale(key)
    if len(base.shape) not in (2, 3) or any(len(factor.shape) > 2 for factor in update.factors.values()):
        raise CheckpointError(f"{file}: {update.module} is not a linear layer or an embedding. {MERGE_WITH_PEFT}")
    embedding = "lora_embedding_A" in update.factors
    a, b = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")
    # Embeddings and GPT-2's layers are stored as [in, out], but all factors are those of an [out, in] matrix.
    flipped = embedding or link.transposed
    experts = base.shape[0] if len(base.shape) == 3 and is_parameter else 1
    rows, columns = base.shape[-2], base.shape[-1]
    outputs, inputs = (columns, rows) if flipped else (rows, columns)
    shapes: dict[str, tuple[int, ...]] = {a: (experts * rank, inputs), b: (outputs, experts * rank)}
    shapes |= {"lora_B.bias": (outputs,)} if "lora_B.bias" in update.factors else {}
    factors = {f"{update.module}.{factor}": tensor for factor, tensor in update.factors.items()}
    _require(factors, {f"{update.module}.{factor}": shape for factor, shape in shapes.items()}, file)
    down, up = update.factors[a], update.factors[b]
    if flipped and len(base.shape) == 2:
        merged = {name: base.plus_low_rank(down.transpose(), up.transpose(), scale)}
    elif len(base.shape) == 2:
        merged = {name: base.plus_low_rank(up, down, scale)}
    elif is_parameter:
        merged = {name: _merged_experts(base, up, down, scale)}
    else:  # A native stack of experts is one layer, and they all get the same update.
        merged = {name: concatenate([each.plus_low_rank(up, down, scale) for each in base.split([1] * base.shape[0])])}
    if extra := update.factors.get("lora_B.bias"):
        if (bias := f"{update.module}.bias") not in tensors:
            raise CheckpointError(
                f"{file}: lora_bias gives {update.module} a bias, for which the model has no place, so the adapter "
                "cannot be merged. Convert the model without it."
            )
        merged[bias] = tensors[bias].plus_low_rank(extra, LazyTensor.constant((1, 1), FLOAT32, 1), scale)
    return merged


def _merged_experts(base: LazyTensor, up: LazyTensor, down: LazyTensor, scale: float) -> LazyTensor:
    """Each expert has a run of the rows of `down`, but the experts take turns in the columns of `up`."""
    experts, width = base.shape[0], down.shape[0]
    rank, columns = width // experts, up.transpose()
    ups = (columns.take(range(expert, width, experts)).transpose() for expert in range(experts))
    parts = zip(base.split([1] * experts), ups, down.split([rank] * experts), strict=True)
    return concatenate([matrix.plus_low_rank(own_up, own_down, scale) for matrix, own_up, own_down in parts])
