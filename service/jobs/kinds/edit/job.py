"""This module checks an edit's request before it is queued, and runs the job. It publishes as a conversion does."""

from functools import partial

from pydantic import Field

import blockport
from blockport.converters.core.options import read_options
from blockport.converters.operations.editing.options import EditOptions
from blockport.service.access.caller import Caller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.kinds.conversion.job import is_made, publish_once, reuse
from blockport.service.jobs.kinds.conversion.schemas import ConversionResult
from blockport.service.jobs.kinds.conversion.shards import finished_shards, keep_shard
from blockport.service.jobs.kinds.edit.work import edit, planned_size
from blockport.service.jobs.kinds.planning import digest, readable
from blockport.service.jobs.kinds.requests import Destination, Device, Source, request_config
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.maintenance.usage import room_for
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.publishing import Derivation, Draft


class EditRequest(EditOptions):
    model_config = request_config({"source": "team/llama", "destination": "team/hybrid", "replace": "1,3=gdn"})

    source: Source
    destination: Destination
    tokenizer: str | None = Field(
        default=None, description="A model of the zoo, as `owner/name[@revision]`, whose tokenizer to add."
    )
    device: Device = "cpu"

    @property
    def options(self) -> EditOptions:
        return EditOptions(**{name: getattr(self, name) for name in EditOptions.model_fields})

    @property
    def recipe(self) -> str:
        """This hash covers all that decides the output, so that an equal edit is recognised."""
        return digest(["edit", self.model_dump(mode="json", exclude={"destination"}), blockport.__version__])


def _plan(zoo: Zoo, _: Settings, caller: Caller, request: EditRequest) -> Submission:
    """Refuse a request that the files' headers show cannot work, and fill in its revisions."""
    destination = ModelName.parse(request.destination)
    caller.require("write", destination.owner)
    source = readable(zoo, caller, request.source)
    tokenizer = None if request.tokenizer is None else readable(zoo, caller, request.tokenizer).reference
    fixed = {"source": source.reference, "tokenizer": tokenizer, **dict(read_options(request, source))}
    request = request.model_copy(update=fixed)
    with zoo.data.workspace() as workspace:
        folder = zoo.check_out(request.source, workspace)
        words = zoo.check_out(tokenizer, workspace) if tokenizer else None
        size = zoo.pool.call(partial(planned_size, workspace, folder, request.destination, words, request.options))
    # A short request can describe a model of any size, so it is held to what its sender could have uploaded.
    zoo.limits.check("max_upload_size", size)
    if not is_made(zoo, caller, destination, request.recipe):
        room_for(zoo.data, zoo.limits.quotas, destination.owner).require(size)
    return Submission(
        request,
        inputs=[request.source, *filter(None, [tokenizer])],
        writes=[destination.owner],
        key=digest([request.recipe, destination.key]),
        shortcut=partial(reuse, zoo, caller, destination, request.recipe),
    )


def _run(run: Run, request: EditRequest) -> Publish:
    folder_of, recipe = partial(run.zoo.check_out, workspace=run.workspace), request.recipe
    source, tokenizer = folder_of(request.source), folder_of(request.tokenizer) if request.tokenizer else None
    finished = finished_shards(run, recipe)
    room = room_for(run.zoo.data, run.zoo.limits.quotas, ModelName.parse(request.destination).owner)
    work = partial(edit, run.workspace, source, request.destination, tokenizer, request.options, room, finished)
    output = run.in_child(work, partial(keep_shard, run, recipe), torch=request.check)
    derivation = Derivation(request.source, request.tokenizer, request.options.writing, recipe, output.report)
    draft = Draft(ModelName.parse(request.destination), output.files, output.architecture, derivation=derivation)
    return partial(publish_once, run.zoo, draft, recipe)


EDIT = JobKind(
    name="edit",
    route="/edits",
    description="Queue an edit of the revision that `source` names now: drop blocks, replace or select mixers, resize "
    "the vocabulary, or build a `config`. Its output becomes a revision of `destination`, and is never verified.",
    request=EditRequest,
    result=ConversionResult,
    plan=_plan,
    run=_run,
    refusals={422: "An option is invalid or does not suit the model, or the target cannot express the result."},
    preload=[edit.__module__],
    preload_with_torch=["blockport.converters.operations.editing.movement"],
)
