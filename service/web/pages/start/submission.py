"""Every form starts its job in this way, which adds to no existing model before the user has agreed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from fastapi import Request, Response
from pydantic import BaseModel

from blockport.converters.core.display import some
from blockport.errors import BlockportError
from blockport.service.access.caller import Caller
from blockport.service.http.problems import Problem
from blockport.service.infra.errors import ConflictError
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.kinds.planning import digest
from blockport.service.web.naming import taken_names
from blockport.service.web.rendering import redirect, render
from blockport.service.web.words import with_field_labels
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import ModelName

R = TypeVar("R", bound=BaseModel)


class _UnconfirmedError(ConflictError):
    """The job would add revisions to models that exist, and the user has yet to agree to that."""

    def __init__(self, names: list[str]) -> None:
        self.consent = digest(names)
        what = f"{some(names)} exist" if names[1:] else f"{names[0]} exists"
        super().__init__(
            f"{what} already, or will when another job ends. Choose another name, or tick the box to add a revision."
        )


def start(
    request: Request,
    kind: JobKind[R],
    read: Callable[[], R],
    template: str,
    context: Callable[[], Mapping[str, object]],
    outputs: Callable[[R], list[ModelName]] = lambda _: [],
) -> Response:
    """Submit the request that `read` makes of the posted form, and lead to its job. On an error, show the form again.

    `outputs` lists the models that the checked request adds revisions to.
    """
    engine: Engine = request.app.state.engine
    consent = request.state.fields.get("consent")

    def plan(zoo: Zoo, settings: Settings, caller: Caller, asked: R) -> Submission:
        submission = kind.plan(zoo, settings, caller, asked)
        assert isinstance(submission.request, kind.request)
        # An equal job that is under way is joined, so it is no rival.
        taken = taken_names(zoo, outputs(submission.request), except_job_key=submission.key)
        if taken and consent != digest(taken):
            raise _UnconfirmedError(taken)
        return submission

    try:
        job = engine.submit(request.state.caller, replace(kind, plan=plan), read())
    except BlockportError as error:
        problem = Problem.of(error)
        problem.detail = with_field_labels(problem.detail)
        wanted = error.consent if isinstance(error, _UnconfirmedError) else consent
        return render(request, template, problem, consent=wanted, **context())
    return redirect(f"/jobs/{job.id}")


def destination_of(request: BaseModel) -> list[ModelName]:
    """Return the one output of a request that has a model for its `destination`."""
    return [ModelName.parse(request.model_dump()["destination"])]
