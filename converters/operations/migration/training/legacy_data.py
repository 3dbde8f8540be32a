"""This module spells out the datasets that `data.format`, `path`, `split` and `fim` stood for until 0.3."""

from itertools import accumulate
from pathlib import PurePosixPath
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.io.documents import read_document
from blockport.converters.operations.migration.training.config import TrainingConfig
from blockport.converters.operations.migration.training.sampling import warn_of_legacy_order
from blockport.errors import BlockportError

REASON = "Each dataset is now defined under its own name."
_KEYS = ("format", "path", "split", "fim")
_PHASES = ("training", "validation", "test")
_DEFAULT_SPLIT = [969, 30, 1]


def migrate_legacy_data(config: TrainingConfig, in_use: list[str]) -> None:
    """Define a dataset for each phase that is in use, and keep none of the old keys."""
    if not any(f"data.{key}" in config.settings for key in _KEYS):
        return
    data = config.settings.section("data")
    if data.get("datasets"):
        data.drop(_KEYS, "The old code ignored it, since data.datasets is given.")
        return
    is_random = data.get("format") == "random"
    for phase in _PHASES:
        begin, end = _bounds(data, phase)
        if phase in in_use and (is_random or begin < end):
            new = Draft.of(definition(config, data, phase, f"data.datasets.{phase}"), config.log)
            for key in new:
                origin = {"type": "format", "begin": "split", "end": "split"}.get(key, "path")
                if new.get("type") == "fim" and key != "dataset":
                    origin = f"fim.{key}"
                data.set(f"datasets.{phase}.{key}", new.get(key), REASON, data.sources(origin))
    if not is_random and (seed := config.settings.get("model.distributed.seed")) is not None:
        data.default("seed", seed, "These datasets were shuffled with the model's seed.")
    data.drop("split", "Random data has no parts." if is_random else "Each dataset in use now holds its own part.")
    data.drop("fim", "Without effect on these datasets.")
    data.drop(_KEYS, REASON)


def definition(config: TrainingConfig, data: Draft, phase: str, key: str) -> dict[str, Any]:
    """Return the dataset that the old code built for one phase. `key` is its dotted path in the config."""
    kind = data.typed("format", str, "list")
    if kind == "random":
        return {"type": "random"}
    if kind not in ("list", "file") or phase not in _PHASES:
        raise data.refuse("format", f"no dataset of 0.4 matches `{kind}` for {phase}", "Define it under data.datasets")
    paths = data.get("path", [])
    paths = [str(each).strip() for each in (paths if isinstance(paths, list) else [paths])]
    if len(paths) != 1 and (kind == "file" or not paths or len(paths) % 2):
        raise data.refuse("path", "expected one path, or for the format `list` pairs of a weight and a path")
    warn_of_legacy_order(config)
    begin, end = _bounds(data, phase)
    shards = _read_index(config, paths[0]) if kind == "file" else _pairs(data, paths)
    if shards is None:
        # This is the name that `fast-llm prepare` gives to the config of one part.
        path = str(PurePosixPath(paths[0]).parent / f"fast_llm_config_{phase}.yaml")
        config.to_do[key] = (
            f"0.4 cannot read the index {paths[0]}, and its list of shards could not be read from here. Migrate the "
            f"old config again in the folder where it was launched, or write {path} to blend the shards, each sliced "
            f"from {begin:g} to {end:g}. The .bin and .idx files need not be prepared again."
        )
        dataset = {"type": "file", "path": path}
    else:
        dataset = blend(shards, begin, end)
    if data.typed("fim.rate", float, 0.0) > 0:
        return {"type": "fim", **data.get("fim"), "dataset": dataset}
    return dataset


def blend(shards: list[tuple[float, str]], begin: float = 0, end: float = 1) -> dict[str, Any]:
    """Blend the same part of each shard, given as a weight and a path."""
    parts: list[dict[str, Any]] = [{"type": "memmap", "path": path} for _, path in shards]
    if (begin, end) != (0, 1):
        parts = [{"type": "slice", "dataset": part, "begin": begin, "end": end} for part in parts]
    if len(parts) == 1:
        return parts[0]
    return {"type": "blended", "datasets": parts, "weights": [weight for weight, _ in shards]}


def _bounds(data: Draft, phase: str) -> tuple[float, float]:
    split = data.typed("split", list, _DEFAULT_SPLIT)
    if len(split) > 3 or not all(type(each) in (int, float) and each >= 0 for each in split) or not sum(split) > 0:
        raise data.refuse("split", f"expected up to three shares, found {split!r:.80}")
    edges = [total / sum(split) for total in accumulate([*split, 0, 0], initial=0)]
    index = _PHASES.index(phase)
    return edges[index], edges[index + 1]


def _pairs(data: Draft, paths: list[str]) -> list[tuple[float, str]]:
    if len(paths) == 1:
        return [(1.0, paths[0])]
    try:
        return list(zip(map(float, paths[::2]), paths[1::2], strict=True))
    except ValueError:
        raise data.refuse("path", "expected a weight before each path") from None


def _read_index(config: TrainingConfig, path: str) -> list[tuple[float, str]] | None:
    if (found := config.files.find(path)) is None or not found.is_file():
        return None
    try:
        return read_shards(read_document(found), PurePosixPath(path).parent)
    except BlockportError:
        return None


def read_shards(index: dict[str, Any], folder: PurePosixPath) -> list[tuple[float, str]] | None:
    """Return the weight and the path of each shard in a `fast_llm_dataset.json`, or None if it is not such a file."""
    try:
        return [(float(each["weight"]), str(folder / each["prefix"])) for each in index["datasets"]] or None
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
