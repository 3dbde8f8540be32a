"""Checkpoint folders of all formats have weight files, often an index of them, and other files on the side."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from blockport.converters.containers import training_state
from blockport.converters.containers.base import Contents
from blockport.converters.containers.registry import read_container
from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.output import Files, Shard, split_into_shards
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.io.documents import dump_json, read_document
from blockport.converters.io.files import COPY_AGAIN, ONE_SAVE
from blockport.converters.io.litter import is_litter
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TORCH_FILE = "pytorch_model.bin"
TORCH_INDEX = "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot"}
_UNFIT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_MARKS = ("ok", REPORT_FILE)
"""These files vouch for the save that they lie in, so they must not travel to another."""


def index_files(index: object, where: object) -> list[str]:
    """Return the files that an index names. Each must lie in the folder itself."""
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        found = "none" if index is None else f"{index!r:.80}"
        raise CheckpointError(
            f"{where}: expected an index that maps tensors to files, found {found}. The file may be cut short. "
            f"{COPY_AGAIN}"
        )
    names = sorted(set(index.values()))
    for name in names:
        if name in ("", ".", "..") or "/" in name or "\\" in name or not name.isprintable() or len(name) > 255:
            raise CheckpointError(
                f"{where}: expected the index to name files in its own folder, found {name!r:.200}. "
                "Put the weight files beside it, and list them by their names alone."
            )
    return names


def read_tensors(folder: Source, names: Iterable[str], index: Mapping[str, str] | None = None) -> Weights:
    return read_files(folder, names, index).tensors


def read_files(folder: Source, names: Iterable[str], index: Mapping[str, str] | None = None) -> Contents:
    """Return the tensors of all these files, and the metadata of the first."""
    tensors: Weights = {}
    homes: dict[str, str] = {}
    headers = []
    for name in names:
        contents = read_container(folder / name)
        headers.append(contents.metadata)
        for key, tensor in contents.tensors.items():
            if key in tensors:
                other = homes[key]
                raise CheckpointError(
                    f"{folder / name}: expected {key} in one file, found it here and in {other}. "
                    "Move away the files that belong to another save."
                )
            tensors[key], homes[key] = tensor, name
    for key, name in (index or {}).items():
        if key not in tensors:
            raise CheckpointError(
                f"{folder / name}: expected {key}, as the index says, but found no such tensor. {ONE_SAVE}"
            )
    return Contents(tensors, headers[0] if headers else {})


def read_hub_layout(folder: Source, single: str = SINGLE_FILE) -> tuple[Contents, list[str]]:
    """Return the contents of a single file or of its index, and the files used. As in transformers, the file wins."""
    index_name = f"{single}.index.json"
    if (folder / single).is_file() or not (folder / index_name).is_file():
        return read_files(folder, [single]), [single, index_name]
    index = read_document(folder / index_name).get("weight_map")
    names = index_files(index, folder / index_name)
    return read_files(folder, names, index), [*names, index_name]


def main_dtype(tensors: Weights) -> str:
    """Return the type of most values, in which transformers loads them all by default."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype.name] += 0 if tensor.absorbs_a_setting else tensor.size  # Those were only widened.
    return sizes.most_common(1)[0][0]


def arrange_hub_layout(tensors: Weights, max_bytes: int, documents: Mapping[str, bytes]) -> Files:
    runs = split_into_shards(tensors, max_bytes)
    names = [f"model-{number:05}-of-{len(runs):05}.safetensors" for number in range(1, len(runs) + 1)]
    shards = {name: Shard(run, {"format": "pt"}) for name, run in zip(names, runs, strict=True)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: name for name, shard in shards.items() for key in shard.tensors},
    }
    return Files(shards, {**documents, INDEX_FILE: dump_json(index).encode()})


def is_weight_file(name: str) -> bool:
    return PurePosixPath(name).suffix in _WEIGHT_SUFFIXES and not is_litter(name)


def _is_training_state(entry: Source, name: str) -> bool:
    """A folder counts by its name, or because it holds state and no model of its own."""
    if not entry.is_folder():
        return training_state.is_state_file(name)
    inside = entry.names()
    if {SINGLE_FILE, INDEX_FILE, TORCH_FILE, TORCH_INDEX}.intersection(inside):
        return False
    return training_state.is_state_folder(name) or any(training_state.is_state_file(n) for n in inside if "." in n)


def side_files(folder: Source, used: Collection[str]) -> tuple[dict[str, Source], tuple[Dropped, ...]]:
    """Return the files that travel with a checkpoint, by their paths in the folder, and those that stay behind."""
    carried: dict[str, Source] = {}
    dropped: list[Dropped] = []

    def visit(directory: Source, prefix: str) -> None:
        for last in directory.names():
            entry, name = directory / last, prefix + last
            if name in used or last in _MARKS or is_litter(name):
                continue
            if _UNFIT.search(name):
                dropped.append(
                    Dropped(ascii(name), "Its name has control characters, or is not in the system's encoding.")
                )
            elif _is_training_state(entry, last):
                dropped.append(Dropped(name, training_state.REASON))
            elif name == ADAPTER_CONFIG:
                dropped.append(Dropped(name, "The config of an adapter that was not merged."))
            elif entry.is_folder() and name.count("/") < 32:
                if any(map(is_weight_file, entry.names())):
                    dropped.append(Dropped(name, "A folder with weights of its own. Convert it separately."))
                else:
                    visit(entry, f"{name}/")
            elif not entry.is_file():
                dropped.append(Dropped(name, "Not a file, or a link to a folder or to nothing."))
            elif is_weight_file(name) or name.endswith((".safetensors.index.json", ".bin.index.json")):
                dropped.append(Dropped(name, "Weights or state that the checkpoint does not refer to."))
            else:
                carried[name] = entry

    visit(folder, "")
    return carried, tuple(dropped)
