"""This module turns errors into RFC 9457 problem documents, for responses and for failed jobs alike."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from blockport import errors
from blockport.converters.core.report import ConversionReport
from blockport.service.infra import errors as refusals

MEDIA_TYPE = "application/problem+json"

_MOST_MISTAKES = 20

_logger = logging.getLogger(__name__)

# Clients branch on the codes, so a released one never changes. A subclass comes before its base.
_KINDS: dict[type[Exception], tuple[int, str]] = {
    refusals.UnauthorizedError: (401, "unauthorized"),
    refusals.ForbiddenError: (403, "forbidden"),
    refusals.NotFoundError: (404, "not-found"),
    refusals.ConflictError: (409, "conflict"),
    refusals.QuotaError: (413, "quota-exceeded"),
    refusals.TooLargeError: (413, "too-large"),
    refusals.UploadError: (422, "invalid-upload"),
    refusals.QueueFullError: (429, "queue-full"),
    refusals.BusyTokenError: (429, "too-many-requests"),
    refusals.ClientLeftError: (499, "client-left"),  # Only the log sees this status, which is the one that nginx uses.
    refusals.WorkerLostError: (500, "worker-lost"),
    refusals.LimitError: (422, "job-limit"),
    errors.UnavailableError: (503, errors.UnavailableError.code),
    errors.AmbiguousCheckpointError: (422, errors.AmbiguousCheckpointError.code),
    errors.CheckpointError: (422, errors.CheckpointError.code),
    errors.ConfigError: (422, errors.ConfigError.code),
    errors.UnsupportedTargetError: (422, errors.UnsupportedTargetError.code),
    errors.UnfinishedMigrationError: (422, errors.UnfinishedMigrationError.code),
    errors.MissingDependencyError: (422, errors.MissingDependencyError.code),
    errors.VerificationError: (422, errors.VerificationError.code),
    errors.OutputError: (507, errors.OutputError.code),
    errors.BlockportError: (422, errors.BlockportError.code),
}
_HTTP_CODES = {404: "not-found"}
# Hub clients choose their exception by X-Error-Code. Without it they take a refused download for a network fault.
_HEADERS: dict[type[Exception], dict[str, str]] = {
    refusals.UnauthorizedError: {"WWW-Authenticate": "Bearer", "X-Error-Code": "RepoNotFound"},
    refusals.UnreadableError: {"X-Error-Code": "RepoNotFound"},
    refusals.NoModelError: {"X-Error-Code": "RepoNotFound"},
    refusals.NoRevisionError: {"X-Error-Code": "RevisionNotFound"},
    refusals.NoFileError: {"X-Error-Code": "EntryNotFound"},
    refusals.QueueFullError: {"Retry-After": "10"},
    refusals.BusyTokenError: {"Retry-After": "5"},
    errors.UnavailableError: {"Retry-After": "5"},
}


class EarlyRefusal(HTTPException):
    """This wraps an error raised while FastAPI reads a body, where any other exception would become a bare 400."""

    def __init__(self, error: errors.BlockportError) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST)
        self.error = error


class Problem(BaseModel):
    type: str = Field(description="A stable name for the kind of error.", examples=["urn:blockport:not-found"])
    title: str
    status: int
    detail: str = Field(description="What went wrong, fit to show to a person.")
    report: ConversionReport | None = Field(default=None, description="The report, when a check failed.")

    @property
    def code(self) -> str:
        return self.type.rpartition(":")[2]

    @classmethod
    def named(cls, status: int, code: str, detail: str) -> "Problem":
        return cls(
            type=f"urn:blockport:{code}", title=code.replace("-", " ").capitalize(), status=status, detail=detail
        )

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        error = refusals.as_disk_full(error)
        for kind, (status, code) in _KINDS.items():
            if isinstance(error, kind):
                problem = cls.named(status, code, str(error))
                problem.report = error.report if isinstance(error, errors.VerificationError) else None
                return problem
        return cls.named(
            500, "internal-error", "Something failed unexpectedly. Look in the server's log for the details."
        )

    def response(self) -> Response:
        body = self.model_dump_json(exclude={"report"} if self.report is None else None)
        # This is the message that Hub clients show, and the only one that an answer to HEAD can have.
        message = self.detail[:500].encode("unicode_escape").decode().strip()
        return Response(body, self.status, {"X-Error-Message": message}, MEDIA_TYPE)


def declared(descriptions: dict[int | str, str]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI entries for a route's errors, given a description of each status."""
    content = {MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{Problem.__name__}"}}}
    return {status: {"description": text, "content": content} for status, text in descriptions.items()}


def install_handlers(app: FastAPI) -> None:
    for kind in (errors.BlockportError, OSError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, EarlyRefusal):
        error = error.error
    if isinstance(error, RequestValidationError):
        return Problem.named(422, "invalid-request", _describe_invalid(error)).response()
    if isinstance(error, HTTPException):
        detail = error.detail
        if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            detail = f"There is no route {request.method} {request.url.path}. See /docs."
        code = _HTTP_CODES.get(error.status_code, "invalid-request")
        response = Problem.named(error.status_code, code, detail).response()
        response.headers.update(error.headers or {})
        return response
    response = Problem.of(error).response()
    response.headers.update(_HEADERS.get(type(error), {}))
    if isinstance(error, OSError):
        _logger.error("%s failed: %s", request.method, error, exc_info=response.status_code == 500 and error)
    return response


def _describe_invalid(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "The body must be JSON. Send it with `Content-Type: application/json`."
    sentences = []
    for each in error.errors()[:_MOST_MISTAKES]:
        place = ".".join(str(step) for step in each["loc"][1:]) or each["loc"][0]
        if each["type"] == "json_invalid":
            sentences.append(f"The body is not valid JSON: {each['ctx']['error']} at character {place}.")
        else:
            sentences.append(f"{place}: {each['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return " ".join([*sentences, "Correct the request, as /docs describes it."])
