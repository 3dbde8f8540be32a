"""This module knows which files of a Hub model a reader needs, and which old ones would shadow an upload."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from blockport.converters.containers.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    SINGLE_FILE,
    TORCH_FILE,
    TORCH_INDEX,
    index_files,
    is_weight_file,
)
from blockport.converters.containers.foreign import FSDP_FOLDER, known_form
from blockport.converters.core.options import StrPath
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.formats import registry
from blockport.converters.formats.megatron import format as megatron
from blockport.converters.io.documents import read_document
from blockport.converters.io.hub import HubCommit, HubModel, is_hub_source, is_offline
from blockport.converters.io.source import LocalSource, MappedSource, Source, as_source
from blockport.errors import CheckpointError

_LAYOUTS = (SINGLE_FILE, INDEX_FILE, TORCH_FILE, TORCH_INDEX)
_SAFETENSORS_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors")
_TORCH_SHARD = re.compile(r"pytorch_model-\d+-of-\d+\.bin")
_SIDE_SUFFIXES = {
    ".json",
    ".txt",
    ".model",
    ".jinja",
    ".tiktoken",
    ".spm",
    ".codes",
    ".tokenizer",
    ".py",
    ".md",
    ".yaml",
    "",
}


def locate(
    source: StrPath | Source,
    only: Callable[[str], bool] | None = None,
    scratch: Path | None = None,
    *,
    text_only: bool = False,
) -> Source:
    """Return a folder as it is, or download an `hf://` model into the Hub client's cache.

    One set of weights is fetched with the small files beside it, unless `only` chooses files by name. Given a `scratch`
    folder, the small files go there, and the weights stay on the Hub and are read by range.
    """
    if not is_hub_source(source):
        return as_source(source)
    model = HubModel.parse(source)
    if is_offline():
        return LocalSource(model.cached((*registry.config_files(), "tokenizer_config.json", ADAPTER_CONFIG)))
    commit = HubCommit(model)
    names = (
        [name for name in commit.names if only(name)] if only else needed_files(commit, scratch, text_only=text_only)
    )
    if not names:
        raise CheckpointError(
            f"{model}: expected the files of a tokenizer, an adapter or modelling code there, found none. "
            "Name a model that has them."
        )
    if scratch:
        # Reading a file's values by range would take thousands of requests.
        whole = {name for name in names for each in registry.formats() if each.needs_values(name)}
        ranged = {name for name in names if (is_weight_file(name) or name.endswith(".distcp")) and name not in whole}
        files = {name: commit.remote(name) if name in ranged else commit.fetch(name, scratch) for name in names}
        return MappedSource.of(str(model), files, scratch, prefix=f"{model}/", headers_only=True)
    paths = [commit.fetch(name, None) for name in names]
    commit.remember(names[0])
    return LocalSource(paths[0].parents[names[0].count("/")])


def _other_configs() -> list[str]:
    """Return the config files of the formats that are not laid out as transformers expects."""
    return [name for name in registry.config_files() if name != "config.json"]


def needed_files(commit: HubCommit, folder: Path | None, *, text_only: bool = False) -> list[str]:
    """Choose one set of weights and the small files beside it. The config and index are fetched into `folder`."""
    model = commit.model
    top = [name for name in commit.names if "/" not in name or name.startswith("additional_chat_templates/")]
    small = [name for name in top if PurePosixPath(name).suffix in _SIDE_SUFFIXES and name not in _LAYOUTS]
    small += [name for name in top if name.startswith("tokenizer.model.")]  # Mistral adds a version to this name.
    if any(name in top for name in _other_configs()):
        return [*small, *(name for name in top if name.endswith(".safetensors"))]
    if ADAPTER_CONFIG in top:
        small += [name for name in ADAPTER_WEIGHTS if name in top][:1]
        if "config.json" not in top:
            return small
    layout = next((name for name in _LAYOUTS if name in top), None)
    if layout is None and (saved := _training_checkpoint(commit, folder)):
        return list(dict.fromkeys([*small, *saved]))
    if "config.json" not in top or layout is None:
        found = ", ".join(top[:5]) or "no files"
        inside = [name.removesuffix("/config.json") for name in commit.names if name.endswith("/config.json")]
        advice = known_form(top) or (
            f"Name a subfolder that has them, such as {replace(model, folder=model.path(inside[0]))}."
            if inside
            else "Name a model, a subfolder or a revision that has them."
        )
        raise CheckpointError(
            f"{model}: expected a config.json with safetensors or .bin weights, found {found}. {advice}"
        )
    # The families take long to import, and other formats start without them.
    from blockport.converters.formats.huggingface.reader import check_config

    def fetch(name: str) -> Source:
        path = commit.fetch(name, folder)
        return MappedSource.of(str(model), {name: path}, path.parent, prefix=f"{model}/") / name

    check_config(fetch("config.json"), text_only=text_only)
    if is_weight_file(layout):
        return [*small, layout]
    index = fetch(layout)
    return [*small, layout, *index_files(read_document(index).get("weight_map"), index)]


def _training_checkpoint(commit: HubCommit, folder: Path | None) -> list[str]:
    """Return the files of a Megatron-LM or distributed PyTorch save. Of a whole run, only the latest are needed."""
    tops = {name.partition("/")[0] for name in commit.names}
    if megatron.TRACKER in tops:
        path = commit.fetch(megatron.TRACKER, folder)
        run = MappedSource.of(str(commit.model), {megatron.TRACKER: path}, path.parent, prefix=f"{commit.model}/")
        step = megatron.latest_iteration(run)
        return [name for name in commit.names if name == megatron.TRACKER or name.startswith(f"{step}/")]
    if ".metadata" in tops or any(map(megatron.RANK_FOLDER.fullmatch, tops)):
        return list(commit.names)
    return [name for name in commit.names if name.startswith(f"{FSDP_FOLDER}/")]


def shadowing_files(old: Collection[str], new: Collection[str]) -> list[str]:
    """Return the old files that a loader would take in place of the new weights, or together with them.

    Some loaders go by an index and others take every shard, but all prefer safetensors to torch files. An old report
    goes too, since it would vouch for weights that it never saw. So does an old adapter, which would be applied to
    them.
    """
    if not any(name in new for name in (*_LAYOUTS, *_other_configs())):
        return []
    names, shards = {SINGLE_FILE, INDEX_FILE, REPORT_FILE, ADAPTER_CONFIG, *ADAPTER_WEIGHTS}, [_SAFETENSORS_SHARD]
    for each in registry.formats():
        if own := list(filter(each.is_shard, old)):
            names.update(own, each.config_files)
    if SINGLE_FILE not in new and INDEX_FILE not in new:
        names.update(_LAYOUTS)
        shards.append(_TORCH_SHARD)
    stale = (name for name in old if name not in new)
    return sorted(name for name in stale if name in names or any(shard.fullmatch(name) for shard in shards))
