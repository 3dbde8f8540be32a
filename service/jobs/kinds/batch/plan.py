"""This module decides which checkpoints a batch takes, and plans the conversion of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from sqlalchemy import select

from blockport.converters.core.options import read_options
from blockport.converters.core.report import BatchItem
from blockport.converters.formats.reading import LONE_TOKENIZER
from blockport.converters.io.source import Source
from blockport.converters.operations.batch.discover import Found, discover
from blockport.converters.operations.batch.recordings import Recordings
from blockport.converters.operations.batch.selection import Selection
from blockport.converters.operations.batch.targets import parse_targets
from blockport.converters.operations.batch.task import triage
from blockport.errors import BlockportError, CheckpointError, UsageError
from blockport.service.access.caller import Caller
from blockport.service.infra.errors import ForbiddenError, NotFoundError
from blockport.service.infra.names import check_name
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.rows import EVERY_OWNER, Submission
from blockport.service.jobs.kinds.batch.schemas import BatchEntry, BatchRequest
from blockport.service.jobs.kinds.batch.work import fitting_targets
from blockport.service.jobs.kinds.conversion.job import recipe_of, resolve_defaults, reuse
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.jobs.kinds.folders import Roots
from blockport.service.jobs.kinds.planning import digest
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo, blobs_of, find_revision
from blockport.service.zoo.names import MAIN, ModelName, name_from_path, parse_reference
from blockport.service.zoo.tables import InspectionRow, ModelRow, RevisionRow, TagRow

Planned = tuple[BatchEntry, Submission | None]


def plan_batch(zoo: Zoo, settings: Settings, caller: Caller, request: BatchRequest) -> Submission:
    """Check the request, and fix the revisions of its models. A folder may be vast, so the job searches it."""
    caller.require("write", check_name(request.destination, "an owner"))
    check_name(f"model{request.suffix}", "a name that `suffix` may give")
    if request.folder is not None:
        if not caller.may("admin", EVERY_OWNER):
            raise ForbiddenError(
                "Reading the server's folders needs a token with `admin` rights to all owners. "
                "Use such a token, or upload the checkpoints with `blockport batch --server`."
            )
        request = request.model_copy(update={"folder": str(Roots.of(settings).folder(request.folder))})
    else:
        request = _fix_models(zoo, caller, request)
    if _recordings(request):
        request = request.model_copy(update={"verify": True})
    targets = parse_targets(request.to)
    request, warnings = resolve_defaults(zoo, caller, request.model_copy(update={"to": targets[0]}))
    request = request.model_copy(update={"to": ",".join(targets)})
    return Submission(
        request,
        inputs=[*(request.models or ()), *filter(None, [request.tokenizer])],
        writes=[request.destination],
        warnings=warnings,
        key=digest(["batch", request.model_dump(mode="json")]),
        administers=[] if request.folder is None else [EVERY_OWNER],
    )


def _selection(request: BatchRequest) -> Selection:
    return Selection(
        tuple(request.include), tuple(request.exclude), request.latest, request.code_dates, request.include_unfinished
    )


def _recordings(request: BatchRequest) -> Recordings | None:
    return None if request.reference is None else Recordings(request.reference)


def _as_found(reference: str) -> Found:
    path = PurePosixPath(reference.partition("@")[0])
    return Found(path, Path(path), path)


def _output_of(reference: str, request: BatchRequest) -> ModelName:
    return ModelName(request.destination, parse_reference(reference)[0].name + request.suffix)


def _fix_models(zoo: Zoo, caller: Caller, request: BatchRequest) -> BatchRequest:
    references = list(dict.fromkeys(_expand(zoo, caller, request)))
    # A model gives one revision, so `latest` has nothing to choose between.
    selection = replace(_selection(request), latest=False)
    chosen = {each.path for each in selection.choose(list(map(_as_found, references)), "among the models")}
    sources: dict[str, str] = {}
    for reference in (each for each in references if _as_found(each).path in chosen):
        output = _output_of(reference, request)
        if output.key == parse_reference(reference)[0].key:
            raise UsageError(f"{output} would be its own output. Name another `destination`, or add a `suffix`.")
        if (rival := sources.setdefault(output.key, reference)) != reference:
            raise UsageError(f"{rival} and {reference} would both become {output}. Put them in separate batches.")
    if not sources:
        raise UsageError("`include` and `exclude` leave none of the models. Write patterns that match `owner/name`.")
    return request.model_copy(update={"models": list(sources.values())})


def _expand(zoo: Zoo, caller: Caller, request: BatchRequest) -> Iterator[str]:
    with zoo.data.database.read() as session:
        for entry in dict.fromkeys(request.models or ()):
            if not entry.endswith("/*"):
                model, revision = parse_reference(entry)
                caller.require("read", model.owner)
                yield find_revision(session, model, revision).reference
                continue
            caller.require("read", owner := check_name(entry.removesuffix("/*"), "an owner"))
            newest = (
                select(ModelRow.key, ModelRow.id, RevisionRow.id)
                .join(ModelRow.tags)
                .join(TagRow.revision)
                .where(ModelRow.owner_key == owner.lower(), TagRow.name == MAIN)
                .where(~RevisionRow.inspection.has(InspectionRow.error.startswith(LONE_TOKENIZER)))
            )
            found = {key: f"{name}@{id_}" for key, name, id_ in session.execute(newest.order_by(ModelRow.key))}
            if not found:
                raise NotFoundError(f"The owner {owner!r} has no models. Check its name, or upload a model first.")
            # What an earlier run of this batch wrote is not to be converted in its turn.
            same_owner = request.suffix and owner.lower() == request.destination.lower()
            outputs = {key + request.suffix.lower() for key in found} if same_owner else set()
            yield from (reference for key, reference in found.items() if key not in outputs)


def plan_children(zoo: Zoo, settings: Settings, request: BatchRequest, warnings: Sequence[str]) -> Iterator[Planned]:
    if request.folder is None:
        return (_plan_model(zoo, settings, request, reference, warnings) for reference in request.models or ())
    roots = Roots.of(settings)
    root = roots.folder(request.folder)
    found = discover(
        root,
        [roots.data_dir],
        follow_links=False,
        recordings=_recordings(request),
        with_config=request.source_config is not None,
    )
    found = _selection(request).choose(found, f"under {root}")
    return (_plan_folder(zoo, settings, request, each, warnings) for each in found)


def _plan_model(zoo: Zoo, settings: Settings, batch: BatchRequest, reference: str, warnings: Sequence[str]) -> Planned:
    with zoo.data.database.read() as session:
        row = find_revision(session, *parse_reference(reference))
        size, format_, stored, files = row.size, row.format, read_options(row), blobs_of(row)
    found = _as_found(reference)
    request = _child_request(batch, found, reference, _output_of(reference, batch))
    request = request.model_copy(update=dict(read_options(request, stored)))
    if recordings := _recordings(batch):
        if (name := recordings.name_for(found.path.name)) not in files:
            error = f"It has no recording: {name} is not among its files. Upload one with it, or exclude this model."
            return _failed(BatchItem(path=str(found.path), status="ready", size=size, format=format_), error)
        request = request.model_copy(update={"reference": f"{reference}:{name}"})
    request, fits = _choose_target(zoo, request, partial(zoo.check_out, reference))
    entry = BatchEntry(path=str(found.path), status="ready", size=size, format=format_, target=request.to, fits=fits)
    return entry, _child(zoo, request, [reference], recipe_of(request, settings), warnings)


def _plan_folder(zoo: Zoo, settings: Settings, batch: BatchRequest, found: Found, warnings: Sequence[str]) -> Planned:
    roots = Roots.of(settings)
    if not str(found.folder).isprintable():
        found = replace(found, error="Its path is not UTF-8, or has control characters. Rename it.")
    elif not (found.error or found.unreadable):
        try:
            roots.files(found.folder)
        except BlockportError as error:
            found = replace(found, error=str(error))
    item, _ = triage(found, batch.options)
    if item.status != "ready":
        return BatchEntry(**dict(item)), None
    try:
        recording = recordings.find(found.folder) if (recordings := _recordings(batch)) else None
        if recording:
            roots.recording(recording)
    except CheckpointError as error:
        return _failed(item, str(error))
    # The name spells the path from the root, so that two runs do not both become `checkpoint.1000`.
    output = ModelName(batch.destination, name_from_path(roots.relative(found.folder), batch.suffix))
    request, fits = _choose_target(
        zoo,
        _child_request(batch, found, str(found.folder), output),
        lambda workspace: workspace.assemble(roots.label(found.folder), roots.files(found.folder)),
    )
    entry = BatchEntry(**dict(item, target=request.to, fits=fits))
    request = request.model_copy(update={"reference": recording and str(recording)})
    fingerprint = roots.fingerprint(found.folder, request.options, recording)
    return entry, replace(
        _child(zoo, request, [], recipe_of(request, settings, fingerprint), warnings), administers=[EVERY_OWNER]
    )


def _failed(item: BatchItem, error: str) -> Planned:
    return BatchEntry(**dict(item, status="failed", error=error, error_type=CheckpointError.code)), None


def _child_request(batch: BatchRequest, found: Found, source: str, output: ModelName) -> ConversionRequest:
    options = _selection(batch).options_for(found, batch.options)
    return ConversionRequest(**dict(options), source=source, destination=str(output), tokenizer=batch.tokenizer)


def _choose_target(
    zoo: Zoo, request: ConversionRequest, open_source: Callable[[Workspace], Source]
) -> tuple[ConversionRequest, list[str] | None]:
    """Leave the request one of its targets, and list all that fit. Where none does, the child job will say why."""
    targets, options = request.to.split(","), request.options
    try:
        with zoo.data.workspace() as workspace:
            fits = zoo.pool.call(partial(fitting_targets, open_source(workspace), options))
    except (BlockportError, OSError):
        fits = None
    return request.model_copy(update={"to": next((each for each in targets if each in (fits or ())), targets[0])}), fits


def _child(zoo: Zoo, request: ConversionRequest, inputs: list[str], recipe: str, warnings: Sequence[str]) -> Submission:
    output = ModelName.parse(request.destination)
    # The token that asked is no longer at hand, so earlier outputs are looked for only where it could write.
    caller = Caller(None, "batch", "write", frozenset([output.owner.lower()]))
    return Submission(
        request,
        inputs=[*inputs, *filter(None, [request.tokenizer])],
        writes=[output.owner],
        warnings=warnings,
        shortcut=partial(reuse, zoo, caller, output, recipe),
    )
