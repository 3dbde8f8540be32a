"""This module migrates the definitions of datasets. 0.4 still reads the old `.bin` and `.idx` files that they name."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.io.documents import read_document, read_text
from blockport.converters.operations.migration.training import legacy_data
from blockport.converters.operations.migration.training.config import TrainingConfig
from blockport.errors import BlockportError

_TYPES = ("random", "memmap", "concatenated", "slice", "sampled", "blended", "file", "concatenated_memmap", "fim")
_TYPES_OF_0_4 = ("random", "memmap", "concatenated", "slice", "blended", "file", "fim", "streaming", "test_slow")
_PHASES = ("Training", "Validation", "Test")
_REMOVED = {"memmap": ("num_documents", "num_tokens"), "blended": ("legacy",)}
_MAX_NESTED_FILES = 8


def is_dataset_config(document: dict[str, Any]) -> bool:
    """Return whether a file defines one dataset, as those do that `fast-llm prepare` writes."""
    return (
        document.get("type") in _TYPES
        or document.keys() == {"config", "metadata"}
        or (document.keys() == {"datasets"} and isinstance(document["datasets"], list))
    )


def migrate_dataset_config(config: TrainingConfig) -> None:
    """Migrate a file that defines one dataset."""
    settings = config.settings
    if "config" in settings:
        return
    if "type" not in settings:
        if (shards := legacy_data.read_shards(settings.plain(), PurePosixPath())) is None:
            raise settings.refuse("datasets", "expected a `prefix` and a `weight` for each shard")
        _update(settings, legacy_data.blend(shards), "0.4 cannot read the old index, so its shards are now a blend.")
        config.log.warn(
            "This is the whole dataset, without the parts that data.split made. To keep those, migrate the training "
            "config in the folder where it was launched."
        )
    migrate_dataset(config, settings, "dataset")
    config.log.note("Its paths are relative to the file, so save it beside the old one. 0.4 reads the same shards.")
    if leaves_its_folder(settings.plain()):
        config.to_do["path"] = (
            "0.4 refuses a path in this file that is absolute or has `..`. Link the shards into the file's folder, or "
            "migrate the training config where it can read this file, and it will hold the definition itself."
        )


def rename_phases(settings: Draft) -> None:
    for phase in _PHASES:
        settings.move(f"data.datasets.{phase}", f"data.datasets.{phase.lower()}")


def migrate_datasets(config: TrainingConfig) -> None:
    settings = config.settings
    for name, dataset in settings.section("data.datasets").sections() if settings.get("data.datasets") else ():
        migrate_dataset(config, dataset, f"data.datasets.{name}", name)


def migrate_dataset(config: TrainingConfig, dataset: Draft, key: str, name: str = "training") -> None:
    """Migrate the definition at the dotted path `key`, with all those inside it."""
    migration = _Migration(config, key, name)
    _update(dataset, migration.visit(dataset.plain()), " ".join(dict.fromkeys(migration.reasons)))


def give_tokenizer(config: TrainingConfig, section: Draft) -> None:
    """Copy `data.tokenizer` into a section that needs one."""
    for key in ("path", "bos_token"):
        if (value := config.settings.get(f"data.tokenizer.{key}")) is not None:
            sources = config.settings.sources(f"data.tokenizer.{key}")
            section.default(f"tokenizer.{key}", value, "Whatever needs a tokenizer now names its own.", sources)


def leaves_its_folder(definition: Any) -> bool:
    """Return whether a definition has a path that 0.4 refuses in a dataset's own config file."""
    if isinstance(definition, dict):
        path = PurePosixPath(str(definition.get("path", "")))
        return path.is_absolute() or ".." in path.parts or leaves_its_folder(list(definition.values()))
    return isinstance(definition, list) and any(map(leaves_its_folder, definition))


def _update(section: Draft, new: dict[str, Any], reason: str) -> None:
    old = section.plain()
    sources = section.sources(*(key for key in old if old[key] != new.get(key)))[:1]
    section.drop([key for key in old if key not in new], reason)
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(section.node(key), dict):
            _update(section.child(key), value, reason)
        elif key not in old or old[key] != value:
            section.set(key, value, reason, () if key in old else sources)


def _relative_to(folder: PurePosixPath, definition: Any) -> Any:
    if isinstance(definition, dict):
        return {
            key: str(folder / value) if key == "path" and isinstance(value, str) else _relative_to(folder, value)
            for key, value in definition.items()
        }
    return [_relative_to(folder, each) for each in definition] if isinstance(definition, list) else definition


@dataclass
class _Migration:
    """This walks one dataset's definition, and collects the reasons for what it changes."""

    config: TrainingConfig
    key: str
    name: str
    reasons: list[str] = field(default_factory=list)
    open_files: int = 0

    def visit(self, definition: Any) -> Any:
        if not isinstance(definition, dict):
            return definition
        kind = str(definition.get("type"))
        if kind == "file":
            return self._file(definition)
        if kind == "concatenated_memmap":
            return self._folder(definition)
        if kind == "legacy":
            self.reasons.append(legacy_data.REASON)
            settings = Draft.of(definition, self.config.log)
            return self.visit(legacy_data.definition(self.config, settings, self.name, self.key))
        if kind == "sampled" and isinstance(definition.get("dataset"), dict):
            return self._sampled(definition)

        if kind not in _TYPES_OF_0_4:
            found = "no type" if definition.get("type") is None else f"the type {kind!r:.80}"
            self.config.to_do.setdefault(
                self.key,
                f"A dataset here has {found}, which 0.4 refuses. Give it a type such as memmap, file or random.",
            )
        new = {key: value for key, value in definition.items() if key not in _REMOVED.get(kind, ())}
        if removed := [key for key in definition if key not in new]:
            self.reasons.append(f"0.4 refuses {' and '.join(removed)} in a {kind} dataset.")
        if "dataset" in new:
            new["dataset"] = self.visit(new["dataset"])
        if isinstance(new.get("datasets"), list):
            new["datasets"] = [self.visit(each) for each in new["datasets"]]
        return self._fim(new) if kind == "fim" else new

    def _sampled(self, definition: dict[str, Any]) -> Any:
        self.reasons.append("0.4 has no `sampled` wrapper.")
        sampling = definition.get("sampling")
        for key, value in sampling.items() if isinstance(sampling, dict) else ():
            if value not in (None, self.config.settings.get(f"data.{key}")):
                self.config.log.warn(
                    f"{self.key} had its own sampling.{key}, {value}, which is dropped. 0.4 samples all datasets with "
                    "data.seed and data.shuffle, so this one's order may change."
                )
        return self.visit(definition["dataset"])

    def _fim(self, definition: dict[str, Any]) -> dict[str, Any]:
        section = Draft.of(definition, self.config.log)
        give_tokenizer(self.config, section)
        if section.plain() != definition:
            self.reasons.append("A fim dataset now names its own tokenizer.")
        self.config.to_do.setdefault(
            self.key,
            "0.4 accepts a fim dataset but stops when it builds one, because its loss masking is always on and "
            "excludes fill-in-the-middle. Replace it by its inner `dataset`, and apply FIM when you prepare the data.",
        )
        return section.plain()

    def _file(self, definition: dict[str, Any]) -> Any:
        """Write a dataset's own config file into the training config if 0.4 would refuse that file."""
        path = definition.get("path")
        found = self.config.files.find(path) if self.open_files < _MAX_NESTED_FILES else None
        try:
            content = read_document(found) if found and found.is_file() else None
        except BlockportError:
            content = None
        if content is None:
            if self.config.is_old:
                self.config.to_do.setdefault(
                    self.key,
                    f"The dataset config {path} could not be read from here. If Fast-LLM prepared it before November "
                    "2025, 0.4 refuses its num_documents and num_tokens. Migrate this config where that file can be "
                    "read, or run `blockport migrate-config` on the file too, and name the result here. Its .bin and "
                    ".idx files need not be prepared again.",
                )
            return definition
        content = content["config"] if content.keys() == {"config", "metadata"} else content
        resolved = _relative_to(PurePosixPath(str(path)).parent, content)
        self.open_files += 1
        new = self.visit(resolved)
        self.open_files -= 1
        if (new == resolved and not leaves_its_folder(content)) or not isinstance(new, dict):
            return definition
        self.reasons.append(f"0.4 cannot read {path} as it is, so its content is written here.")
        return new

    def _folder(self, definition: dict[str, Any]) -> dict[str, Any]:
        path = definition.get("path")
        folder = self.config.files.find(path)
        if folder is None or not folder.path.is_dir():
            self.config.to_do[self.key] = (
                f"0.4 has no concatenated_memmap, and {path} could not be read from here. Migrate the config where it "
                "can be, or list that folder's shards as memmap datasets inside one of type concatenated."
            )
            return definition
        if (folder / "index.txt").is_file():
            names = [line.strip() for line in read_text(folder / "index.txt").splitlines() if line.strip()]
        else:
            names = sorted(each.stem for each in folder.path.glob("*.idx") if each.with_suffix(".bin").is_file())
            self.config.log.warn(
                f"{path} has no index.txt, so the old run took its shards in the file system's order. They are now "
                "sorted by name, which may change the sample order and what a slice holds."
            )
        self.reasons.append("0.4 has no concatenated_memmap, so the shards are listed.")
        shards = [{"type": "memmap", "path": str(PurePosixPath(str(path), name))} for name in names]
        return {"type": "concatenated", "datasets": shards}
