"""One record tells the engine, the API, the metrics and the pages all that they know about a kind of job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from pydantic import BaseModel

from blockport.service.access.caller import Caller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.schemas import Queue, Result
from blockport.service.zoo.catalogue import Zoo

if TYPE_CHECKING:
    from blockport.service.jobs.engine.rows import Submission
    from blockport.service.jobs.engine.run import Publish, Run

R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True, kw_only=True)
class JobKind(Generic[R]):
    name: str
    """The name is stored with each job, and it labels the metrics."""
    route: str
    """A POST to this path under /v1 starts a job."""
    description: str
    """The API's documentation shows this text for the route."""
    request: type[R]
    result: type[Result]
    plan: Callable[[Zoo, Settings, Caller, R], "Submission"]
    """This function checks a request before it is queued, and states which rights the job takes."""
    run: Callable[["Run", R], "Publish"]
    """This function does the work, perhaps more than once. The function that it returns is committed exactly once."""
    queue: Queue = "cpu"
    """A job goes to `gpu` instead of `cpu` if its request has a `device` that is not the CPU."""
    refusals: Mapping[int | str, str] = field(default_factory=dict)
    """The API's documentation shows these texts for the route's error statuses, in place of the general ones."""
    counters: Mapping[str, tuple[str, Sequence[str]]] = field(default_factory=dict)
    """Each counter to which the job adds with `tally` has a description and the names of its labels."""
    preload: Sequence[str] = ()
    """These modules are imported before a child process is forked, so that no job waits for them."""
    preload_with_torch: Sequence[str] = ()
    """These modules are preloaded only for the child processes that need torch."""
