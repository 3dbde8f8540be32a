"""Move attention, SSM and hybrid language models between checkpoint formats, and prove that nothing changed."""

from importlib import import_module
from typing import TYPE_CHECKING

from blockport.errors import (
    AmbiguousCheckpointError,
    BlockportError,
    CheckpointError,
    ConfigError,
    MissingDependencyError,
    OutputError,
    RemoteError,
    UnavailableError,
    UnfinishedMigrationError,
    UnsupportedTargetError,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from blockport.converters.operations.batch.run import batch
    from blockport.converters.operations.convert import convert
    from blockport.converters.operations.diff.run import diff
    from blockport.converters.operations.editing.run import edit
    from blockport.converters.operations.inspection import inspect
    from blockport.converters.operations.migration.migrate import migrate_config
    from blockport.converters.operations.models import init, load, save
    from blockport.converters.operations.recording import record, recording_script
    from blockport.converters.operations.runs.migrate import migrate_run
    from blockport.converters.operations.verification import verify
    from blockport.model.config import ModelConfig
    from blockport.service.client.client import Client
    from blockport.service.client.jobs import RemoteJob

__version__ = "0.1.0"
__all__ = [
    "AmbiguousCheckpointError",
    "BlockportError",
    "CheckpointError",
    "Client",
    "ConfigError",
    "MissingDependencyError",
    "ModelConfig",
    "OutputError",
    "RemoteError",
    "RemoteJob",
    "UnavailableError",
    "UnfinishedMigrationError",
    "UnsupportedTargetError",
    "UsageError",
    "VerificationError",
    "batch",
    "convert",
    "diff",
    "edit",
    "init",
    "inspect",
    "load",
    "migrate_config",
    "migrate_run",
    "record",
    "recording_script",
    "save",
    "verify",
]

# These load on first use, which keeps `import blockport` and `blockport --help` quick.
_HOMES = {
    "batch": "converters.operations.batch.run",
    "migrate_config": "converters.operations.migration.migrate",
    "migrate_run": "converters.operations.runs.migrate",
    "convert": "converters.operations.convert",
    "diff": "converters.operations.diff.run",
    "edit": "converters.operations.editing.run",
    "inspect": "converters.operations.inspection",
    "init": "converters.operations.models",
    "load": "converters.operations.models",
    "save": "converters.operations.models",
    "record": "converters.operations.recording",
    "recording_script": "converters.operations.recording",
    "verify": "converters.operations.verification",
    "ModelConfig": "model.config",
    "Client": "service.client.client",
    "RemoteJob": "service.client.jobs",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'blockport' has no attribute {name!r}")
        return getattr(import_module(f"blockport.{_HOMES[name]}"), name)
