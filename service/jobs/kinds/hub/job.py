"""Imports from, and exports to, the Hub that the operator has chosen."""

from functools import partial

from sqlalchemy.orm import Session

from blockport.converters.io.hub import HubModel
from blockport.errors import UsageError
from blockport.service.access.caller import Caller
from blockport.service.infra.limits import Limits
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.kinds.conversion.job import digest, readable
from blockport.service.jobs.kinds.hub.work import Hub, fetch, send
from blockport.service.jobs.kinds.requests import ExportRequest, ImportRequest
from blockport.service.jobs.schemas import ExportResult, ImportResult
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_newest
from blockport.service.zoo.names import ModelName, parse_reference
from blockport.service.zoo.publishing import Draft, ensure_model, publish


def _require(hub: Hub | None) -> Hub:
    if hub is None:
        raise UsageError(
            "This server talks to no Hub. Its operator can set BLOCKPORT_HUB_ENDPOINT, for example to "
            "https://huggingface.co, and BLOCKPORT_HUB_TOKEN."
        )
    return hub


def plan_import(hub: Hub | None, caller: Caller, request: ImportRequest) -> Submission:
    destination = ModelName.parse(request.destination)
    caller.require("write", destination.owner)
    request = request.model_copy(update={"source": str(HubModel.parse(request.source))})
    _require(hub)
    key = digest(["import", request.model_dump(mode="json")])
    return Submission("import", request, inputs=[], writes=[destination.owner], key=key)


def run_import_job(hub: Hub | None, run: Run) -> Publish:
    request = run.request(ImportRequest)
    folder = run.workspace.reserve(request.source)
    limits = Limits.model_construct(**{name: getattr(run.zoo.limits, name) for name in Limits.model_fields})
    fetched = run.in_child(
        partial(fetch, _require(hub), request.source, request.code_date, limits, run.workspace, folder)
    )
    origin = str(HubModel(HubModel.parse(request.source).repo, fetched.commit))
    model = ModelName.parse(request.destination)
    draft = Draft(model, fetched.files, fetched.architecture, request.code_date, f"Imported from {origin}")

    def publish_if_new(session: Session) -> ImportResult:
        ensure_model(session, model)
        newest = find_newest(session, model)
        before, after = ({path: blob.sha256 for path, blob in each.items()} for each in (blobs_of(newest), draft.files))
        if newest is not None and (before, newest.code_date) == (after, request.code_date):
            revision = describe_revision(newest)
        else:
            revision = publish(run.zoo, session, draft)
        return ImportResult(model=revision.model, revision=revision.revision, source=origin)

    return publish_if_new


def plan_export(zoo: Zoo, hub: Hub | None, caller: Caller, request: ExportRequest) -> Submission:
    """It takes `admin` rights, since it publishes the model elsewhere under the operator's name."""
    owner = parse_reference(request.source)[0].owner
    caller.require("admin", owner)
    source, destination = readable(zoo, caller, request.source).reference, HubModel.parse(request.destination)
    _require(hub)
    request = request.model_copy(update={"source": source, "destination": str(destination)})
    key = digest(["export", request.model_dump(mode="json")])
    return Submission("export", request, inputs=[source], writes=[], administers=[owner], key=key)


def run_export_job(hub: Hub | None, run: Run) -> Publish:
    request = run.request(ExportRequest)
    folder, message = run.zoo.check_out(request.source, run.workspace), request.message or "Upload with blockport"
    work = partial(send, _require(hub), request.destination, request.private, message, run.workspace, folder)
    # The commit is made elsewhere, so the database must confirm just before it that the job is still ours.
    confirm = partial(run.workshop.persist, run.claim.check)
    sent = run.in_child(work, confirm)
    destination = HubModel(HubModel.parse(request.destination).repo, sent.commit)
    result = ExportResult(destination=str(destination), removed=sent.removed)
    return lambda _: result
