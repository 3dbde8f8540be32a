"""These jobs import from, and export to, the Hub that the operator has chosen."""

from functools import partial

from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from blockport.converters.core.options import RevisionOptions, read_options
from blockport.converters.io.hub import HubModel
from blockport.errors import UsageError
from blockport.service.access.caller import Caller
from blockport.service.infra.limits import Limits
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.engine.schemas import Result, Summary
from blockport.service.jobs.kinds.conversion.shards import finished_shards, keep_shard
from blockport.service.jobs.kinds.hub.work import Hub, fetch, send
from blockport.service.jobs.kinds.planning import digest, readable
from blockport.service.jobs.kinds.requests import Destination, Source, Text, request_config
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_newest
from blockport.service.zoo.names import ModelName, parse_reference
from blockport.service.zoo.publishing import Draft, ensure_model, publish
from blockport.service.zoo.schemas import MAX_MESSAGE, RevisionLink
from blockport.service.zoo.uploads.reports import reported_derivation


class ImportRequest(RevisionOptions):
    model_config = request_config({"source": "hf://openai-community/gpt2", "destination": "team/gpt2"})

    source: str = Field(description="A model of the Hub: `owner/name[@revision]`, with or without `hf://`.")
    destination: Destination


class ImportResult(RevisionLink, Result):
    source: str = Field(description="The commit that was fetched, as `hf://owner/name@commit`.")

    def summary(self) -> Summary:
        return Summary([self.reference], self)


class ExportRequest(BaseModel):
    model_config = request_config({"source": "team/current", "destination": "hf://my-org/hybrid"})

    source: Source
    destination: str = Field(description="A model of the Hub: `owner/name[@branch]`, with or without `hf://`.")
    private: bool = Field(
        default=True, description="Create the model as private, and refuse one that is public already."
    )
    message: Text | None = Field(default=None, max_length=MAX_MESSAGE, description="Of the commit.")


class ExportResult(Result):
    destination: str = Field(description="The commit that holds the files, as `hf://owner/name@commit`.")
    removed: list[str] | None = Field(
        default=None,
        description="The old files that the commit removed, since they would shadow the new weights. "
        "Null if the release that ran the job did not record them.",
    )

    def summary(self) -> Summary:
        removed = [f"Removed there, in favour of the new weights: {', '.join(self.removed)}"] if self.removed else []
        return Summary([self.destination, *removed])


def _require_hub(settings: Settings) -> Hub:
    if settings.hub_endpoint is None:
        raise UsageError(
            "This server talks to no Hub. Ask its operator to set BLOCKPORT_HUB_ENDPOINT, for example to "
            "https://huggingface.co, and BLOCKPORT_HUB_TOKEN."
        )
    token = settings.hub_token.get_secret_value() if settings.hub_token else None
    return Hub(str(settings.hub_endpoint).rstrip("/"), token)


def _plan_import(_: Zoo, settings: Settings, caller: Caller, request: ImportRequest) -> Submission:
    destination = ModelName.parse(request.destination)
    caller.require("write", destination.owner)
    request = request.model_copy(update={"source": str(HubModel.parse(request.source))})
    _require_hub(settings)
    key = digest(["import", request.model_dump(mode="json")])
    return Submission(request, inputs=[], writes=[destination.owner], key=key)


def _resume_or_keep(run: Run, commit: str, file: tuple[str, StagedBlob] | None = None) -> Blob | dict[str, Blob]:
    recipe = digest(["import", commit])
    return finished_shards(run, recipe) if file is None else keep_shard(run, recipe, *file)


def _run_import(run: Run, request: ImportRequest) -> Publish:
    limits = Limits.model_construct(**{name: getattr(run.zoo.limits, name) for name in Limits.model_fields})
    fetched = run.in_child(
        partial(fetch, _require_hub(run.settings), request.source, read_options(request), limits, run.workspace),
        partial(_resume_or_keep, run),
    )
    origin = str(fetched.model)
    model = ModelName.parse(request.destination)
    made = reported_derivation(run.zoo, run.workspace, model, fetched.files, None)
    draft = Draft(model, fetched.files, fetched.architecture, read_options(request), f"Imported from {origin}", made)

    def publish_if_new(session: Session) -> ImportResult:
        ensure_model(session, model)
        newest = find_newest(session, model)
        before, after = ({path: blob.sha256 for path, blob in each.items()} for each in (blobs_of(newest), draft.files))
        if newest is not None and (before, read_options(newest)) == (after, draft.options):
            revision = describe_revision(newest)
        else:
            revision = publish(run.zoo, session, draft)
        return ImportResult(model=revision.model, revision=revision.revision, source=origin)

    return publish_if_new


def _plan_export(zoo: Zoo, settings: Settings, caller: Caller, request: ExportRequest) -> Submission:
    """An export takes `admin` rights, since it publishes the model elsewhere under the operator's name."""
    owner = parse_reference(request.source)[0].owner
    caller.require("admin", owner)
    source, destination = (
        readable(zoo, caller, request.source).reference,
        HubModel.parse_destination(request.destination),
    )
    _require_hub(settings)
    request = request.model_copy(update={"source": source, "destination": str(destination)})
    key = digest(["export", request.model_dump(mode="json")])
    return Submission(request, inputs=[source], writes=[], administers=[owner], key=key)


def _run_export(run: Run, request: ExportRequest) -> Publish:
    folder, message = run.zoo.check_out(request.source, run.workspace), request.message or "Upload with blockport"
    work = partial(
        send, _require_hub(run.settings), request.destination, request.private, message, run.workspace, folder
    )
    # The commit is made elsewhere, so the database must confirm just before it that the job is still ours.
    confirm = partial(run.context.retry_write, run.claim.check)
    sent = run.in_child(work, confirm)
    destination = HubModel(HubModel.parse(request.destination).repo, sent.commit)
    result = ExportResult(destination=str(destination), removed=sent.removed)
    return lambda _: result


IMPORT = JobKind(
    name="import",
    route="/imports",
    description="Fetch a model from the server's Hub, as a revision of `destination`.",
    request=ImportRequest,
    result=ImportResult,
    plan=_plan_import,
    run=_run_import,
)
EXPORT = JobKind(
    name="export",
    route="/exports",
    description="Commit a revision's files, as they are, to a model on the server's Hub.",
    request=ExportRequest,
    result=ExportResult,
    plan=_plan_export,
    run=_run_export,
)
