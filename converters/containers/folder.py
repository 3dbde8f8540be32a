"""What checkpoint folders of all formats have in common: an index of weight files, and files on the side."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from blockport.converters.containers.safetensors import read_header
from blockport.converters.core.checkpoint import Dropped, Files, Shard, Weights, deal
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.io.documents import dump_json, read_document
from blockport.converters.io.files import COPY_AGAIN, unreadable
from blockport.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ONE_SAVE = "Copy the whole checkpoint again, so that its config and weights come from the same save."

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot"}
_UNFIT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_LITTER = {"ok", REPORT_FILE, ".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__", ".git", ".cache"}


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def index_files(index: object, where: Path) -> list[str]:
    """The files that an index names. Each must lie in the folder itself."""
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


def read_tensors(
    folder: Path,
    names: Iterable[str],
    index: Mapping[str, str] | None = None,
    read: Callable[[Path], Weights] = lambda path: read_header(path).tensors,
) -> Weights:
    tensors: Weights = {}
    homes: dict[str, str] = {}
    for name in names:
        for key, tensor in read(folder / name).items():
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
    return tensors


def read_hub_layout(folder: Path) -> tuple[Weights, list[str]]:
    """The tensors of a single file or of an index, and the files used. As in transformers, the single file wins."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return read_tensors(folder, [SINGLE_FILE]), [SINGLE_FILE, INDEX_FILE]
    index = read_document(folder / INDEX_FILE).get("weight_map")
    names = index_files(index, folder / INDEX_FILE)
    return read_tensors(folder, names, index), [*names, INDEX_FILE]


def main_dtype(tensors: Weights) -> str:
    """The type of most values, in which transformers loads them all by default."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype.name] += 0 if tensor.absorbs_a_setting else tensor.size  # Those were only widened.
    return sizes.most_common(1)[0][0]


def arrange_hub_layout(tensors: Weights, max_bytes: int, documents: Mapping[str, bytes]) -> Files:
    runs = deal(tensors, max_bytes)
    names = [f"model-{number:05}-of-{len(runs):05}.safetensors" for number in range(1, len(runs) + 1)]
    shards = {name: Shard(run, {"format": "pt"}) for name, run in zip(names, runs, strict=True)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: name for name, shard in shards.items() for key in shard.tensors},
    }
    return Files(shards, {**documents, INDEX_FILE: dump_json(index).encode()})


def is_weight_file(name: str) -> bool:
    return PurePosixPath(name).suffix in _WEIGHT_SUFFIXES and not name.startswith("._")


def _holds_weights(folder: Path) -> bool:
    try:
        return any(is_weight_file(path.name) for path in folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from None


def side_files(folder: Path, used: Collection[str]) -> tuple[dict[str, Path], tuple[Dropped, ...]]:
    """The files that travel with a checkpoint, by their paths in the folder, and those that stay behind."""
    carried: dict[str, Path] = {}
    dropped: list[Dropped] = []

    def visit(directory: Path, prefix: PurePosixPath) -> None:
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise unreadable(directory, error) from None
        for entry in entries:
            path, name = Path(entry.path), str(prefix / entry.name)
            if name in used or entry.name in _LITTER or entry.name.startswith("._"):
                continue
            if _UNFIT.search(name):
                dropped.append(
                    Dropped(ascii(name), "Its name has control characters, or is not in the system's encoding.")
                )
            elif entry.is_dir(follow_symlinks=False) and len(prefix.parts) < 32:
                if _holds_weights(path):
                    dropped.append(Dropped(name, "A folder with weights of its own. Convert it separately."))
                else:
                    visit(path, prefix / entry.name)
            elif not path.is_file():
                dropped.append(Dropped(name, "Not a file, or a link to a folder or to nothing."))
            elif is_weight_file(name) or name.endswith((".safetensors.index.json", ".bin.index.json")):
                dropped.append(Dropped(name, "Weights or state that the checkpoint does not refer to."))
            else:
                carried[name] = path

    visit(folder, PurePosixPath())
    return carried, tuple(dropped)
