"""These are all the exceptions that blockport raises on purpose."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockport.converters.core.report import ConversionReport, MigrationReport


class BlockportError(Exception):
    """blockport refused to go on. The message names the cause and what to do, and is fit to show to a user."""

    code = "invalid-request"
    """This names the kind of error in a batch's rows and over REST. A released code never changes."""


class UsageError(BlockportError):
    """An option or argument has a value that cannot be used."""


class ConfigError(BlockportError):
    """A config is malformed or contradicts itself."""

    code = "invalid-config"


class CheckpointError(BlockportError):
    """A checkpoint is missing, damaged or in no known format."""

    code = "invalid-checkpoint"


class AmbiguousCheckpointError(CheckpointError):
    """The files can be read in several ways, and only a config, or the date of the code that wrote them, can choose."""

    code = "ambiguous-checkpoint"


class UnsupportedTargetError(BlockportError):
    """The target format cannot express the model."""

    code = "unsupported-target"


class OutputError(BlockportError):
    """The destination cannot be written."""

    code = "storage-failed"


class DiskFullError(OutputError):
    """The disk is full. Another worker may have room, and so may this one later."""

    def __init__(self, message: str = "The server's disk is full. Free some space there, and try again.") -> None:
        super().__init__(message)


class UnavailableError(BlockportError):
    """A store or a server could not be reached. The same request may work later."""

    code = "unavailable"


class RemoteError(BlockportError):
    """A server refused or ended something for a reason that has no class of its own. `code` names the reason."""

    def __init__(self, message: str, code: str = BlockportError.code) -> None:
        super().__init__(message)
        self.code = code


class MissingDependencyError(BlockportError):
    """The command needs an optional package."""

    code = "missing-dependency"


class VerificationError(BlockportError):
    """A check of a conversion failed, so its output was not published."""

    code = "verification-failed"

    def __init__(self, message: str, report: "ConversionReport") -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type["VerificationError"], tuple[str, "ConversionReport"]]:
        return type(self), (str(self), self.report)


class UnfinishedMigrationError(BlockportError):
    """A strict migration of a config left something to do by hand. Its `report` has the result so far."""

    code = "unfinished-migration"

    def __init__(self, message: str, report: "MigrationReport") -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type["UnfinishedMigrationError"], tuple[str, "MigrationReport"]]:
        return type(self), (str(self), self.report)


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise MissingDependencyError(
            f"{purpose} needs torch, which is not installed. Install blockport with its torch extra: "
            "run `pip install '.[torch]'` in a clone of blockport."
        )
