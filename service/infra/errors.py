"""Only the service raises these errors. `http/problems.py` gives each its status and its code."""

import errno

from blockport.errors import BlockportError, DiskFullError, UnavailableError


class UnauthorizedError(BlockportError):
    """The request has no valid token or signature."""


class ForbiddenError(BlockportError):
    """The caller may not do this."""


class UnreadableError(ForbiddenError):
    """The caller may not even see this owner's models."""


class NotFoundError(BlockportError):
    """The model, revision, file or job does not exist."""


class NoModelError(NotFoundError):
    """The model does not exist."""


class NoRevisionError(NotFoundError):
    """The model has no such revision or tag."""


class NoFileError(NotFoundError):
    """The revision has no such file or folder."""


class ConflictError(BlockportError):
    """The request does not fit the present state of what it names."""


class UploadError(BlockportError):
    """An upload is malformed, or holds something that a revision cannot."""


class TooLargeError(BlockportError):
    """The request is past a limit on size, count or depth."""


class QuotaError(TooLargeError):
    """An owner would store more than it may."""


class QueueFullError(BlockportError):
    """Too many jobs are waiting."""


class BusyTokenError(BlockportError):
    """Too many heavy requests with the same token are under way."""


class ClientLeftError(BlockportError):
    """Nobody waits for the answer any more."""

    def __init__(self) -> None:
        super().__init__("The connection closed before the answer was ready. Send the request again.")


class WorkerLostError(BlockportError):
    """The process that ran a job died."""


class LimitError(BlockportError):
    """A job took more time or memory than it may."""


class LostBlobError(UnavailableError):
    """A stored file is missing. This counts as temporary, since a store that is starting up can lack one briefly."""


def lost_blob(name: str) -> LostBlobError:
    return LostBlobError(
        f"The store lacks some or all of {name}. Unless its model has just been deleted, run `blockport storage check`."
    )


def as_disk_full(error: Exception) -> Exception:
    """Turn an OSError that means a full disk into DiskFullError, and return any other error as it is."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return DiskFullError() if full else error


def upload_ended() -> ConflictError:
    return ConflictError("The upload has been completed or has expired meanwhile. Start it again.")
