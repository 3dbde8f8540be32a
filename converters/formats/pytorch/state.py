"""This module picks a model's tensors from a trainer's state, and opens no others."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from blockport.converters.containers import training_state
from blockport.converters.containers.folder import read_files, read_hub_layout
from blockport.converters.containers.pytorch.distributed import DistributedSave
from blockport.converters.containers.pytorch.pickles import Record
from blockport.converters.containers.pytorch.saved import Saved, is_tensor, is_tensor_name
from blockport.converters.containers.safetensors import Safetensors
from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.display import some
from blockport.converters.formats.pytorch.format import HUB_LAYOUTS, METADATA
from blockport.converters.formats.wrappers import without_marks
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError

NOT_THE_MODEL = "A tensor that lies outside the model that the config describes."
_TRAINING = re.compile(
    r"(.*_)?(opt|optim|optimizers?|schedulers?|scaler|rng|random|dataloader|train|trainer|training|step|epoch|loss)(_.*)?"
)
_AVERAGED = re.compile(r"(^|[._])(ema|swa)[._]")
_DEEPEST = 8


@dataclass(frozen=True)
class State:
    container: str
    tensors: list[str]
    others: list[str]
    """These name what is no tensor, such as a step count."""
    open: Callable[[list[str]], Weights]
    files: list[str]


def open_state(folder: Source, name: str) -> State:
    """`name` is what `find_weights` returned."""
    source = folder / name
    if name == METADATA or source.is_folder():
        save = DistributedSave(folder if name == METADATA else source)
        files = save.files if name == METADATA else [name]
        return State("distributed checkpoint", save.tensor_names, save.object_names, save.tensors, files)
    if (indexed := name in HUB_LAYOUTS and name.endswith(".json")) or Safetensors().detect(source):
        single = name.removesuffix(".index.json")
        contents, files = read_hub_layout(folder, single) if indexed else (read_files(folder, [name]), [name])
        stored = contents.tensors
        return State("state dict", list(stored), [], lambda names: {name: stored[name] for name in names}, files)
    saved = Saved.open(source)
    values = dict(_flatten(saved.value, "", set()))
    # Any other object among the model's entries may be a quantised weight, which opening it refuses by name.
    tensors = [key for key, value in values.items() if is_tensor(value) or _may_be_weight(key, value)]
    others = sorted(values.keys() - tensors)
    return State(
        "state dict", tensors, others, lambda keys: {key: saved.tensor(key, values[key]) for key in keys}, [name]
    )


def _may_be_weight(name: str, value: object) -> bool:
    return isinstance(value, Record) and name.endswith((".weight", ".bias"))


def _flatten(value: object, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, object]]:
    """Join the keys of nested dicts with dots, as torch.distributed.checkpoint does. A dict is entered only once."""
    if isinstance(value, dict) and id(value) not in seen and depth < _DEEPEST and all(map(is_tensor_name, value)):
        seen.add(id(value))
        for key, child in value.items():
            yield from _flatten(child, f"{path}.{key}" if path else key, seen, depth + 1)
    else:
        yield path, value


def pick_model(state: State, embeddings: Collection[str], where: object) -> tuple[Weights, list[Dropped]]:
    """Return the tensors that lie under the same prefix as the word embeddings, and name all that stays behind."""
    plain = {name: without_marks(name) for name in state.tensors}
    prefixes = {
        min((name.removesuffix(words) for words in found), key=len)
        for name in plain.values()
        if (found := [words for words in embeddings if f".{name}".endswith(f".{words}")])
    }
    trained = sorted(prefix for prefix in prefixes if not _AVERAGED.search(prefix)) or sorted(prefixes)
    if len(trained) != 1:
        found = [f"one under {prefix!r}" for prefix in trained] or state.tensors or ["no tensors"]
        raise CheckpointError(
            f"{where}: expected one model with {next(iter(embeddings))}, as the config says, found {some(found)}. "
            "Give the config of this very model, and save no other model in its file."
        )
    prefix = trained[0]

    def branch(name: str) -> str:
        """Return the name up to its first part that the model's prefix lacks."""
        parts = without_marks(name).split(".")
        shared = sum(prefix.startswith(".".join(parts[: count + 1]) + ".") for count in range(len(parts)))
        return ".".join(parts[: shared + 1])

    def is_training(name: str) -> bool:
        return bool(_TRAINING.fullmatch(branch(name).rpartition(".")[2]))

    averages = tuple(other for other in prefixes if not prefix.startswith(other))
    chosen = [
        name
        for name, unmarked in plain.items()
        if unmarked.startswith(prefix) and not unmarked.startswith(averages) and not is_training(name)
    ]
    reasons = {branch(name): training_state.REASON for name in state.others}
    for name in plain.keys() - chosen:
        reasons[branch(name)] = training_state.REASON if is_training(name) else NOT_THE_MODEL
    return state.open(chosen), [Dropped(name, reason) for name, reason in sorted(reasons.items())]
