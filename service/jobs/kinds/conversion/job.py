"""This module checks a conversion's request before it is queued, and runs the job."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

import blockport
from blockport.converters.core.options import read_options
from blockport.converters.core.report import ConversionReport
from blockport.converters.formats import registry
from blockport.converters.parity.outside.request import Judge, OutsideCode
from blockport.errors import MissingDependencyError, require_torch
from blockport.service.access.caller import Caller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.engine.tallies import tally
from blockport.service.jobs.kinds.conversion.schemas import ConversionFields, ConversionRequest, ConversionResult
from blockport.service.jobs.kinds.conversion.shards import finished_shards, keep_shard
from blockport.service.jobs.kinds.conversion.work import convert, rehearse, verifies_without_torch
from blockport.service.jobs.kinds.folders import Roots
from blockport.service.jobs.kinds.planning import check_out_recording, digest, fix_recording, readable
from blockport.service.zoo.catalogue import Zoo, describe_revision, find_newest, find_report_lists
from blockport.service.zoo.maintenance.usage import room_for
from blockport.service.zoo.names import CARD, ModelName
from blockport.service.zoo.publishing import Derivation, Draft, ensure_model, has_own_card, publish, publish_copy
from blockport.service.zoo.schemas import Revision, size_warnings
from blockport.service.zoo.tables import ModelRow, RevisionRow

F = TypeVar("F", bound=ConversionFields)

_MOST_TENSORS_TO_REHEARSE = 2000
_UNVERIFIED = "The output's logits are not verified, because torch is not installed on the server."


def _plan(zoo: Zoo, settings: Settings, caller: Caller, request: ConversionRequest) -> Submission:
    """Refuse a request that the files' headers show cannot work, and fill in its revisions and defaults."""
    destination = ModelName.parse(request.destination)
    caller.require("write", destination.owner)
    if request.reference is not None:
        request = request.model_copy(update={"verify": True})
    request, warnings = resolve_defaults(zoo, caller, request, partial(_bytes_suffice, zoo, settings, caller, request))
    source = readable(zoo, caller, request.source)
    request = request.model_copy(update={"source": source.reference, **dict(read_options(request, source))})
    if request.adapter is not None:
        request = request.model_copy(update={"adapter": readable(zoo, caller, request.adapter).reference})
    inputs = [source.reference, *filter(None, [request.tokenizer, request.adapter])]
    if request.reference is not None:
        holder, reference = fix_recording(zoo, caller, request.reference, source)
        inputs, request = [*inputs, holder], request.model_copy(update={"reference": reference})

    recipe = recipe_of(request, settings)
    if not (is_made(zoo, caller, destination, recipe) or _is_large_and_fits(source, request.to)):
        with zoo.data.workspace() as workspace:
            folder = zoo.check_out(source.reference, workspace)
            tokenizer = zoo.check_out(request.tokenizer, workspace) if request.tokenizer else None
            adapter = zoo.check_out(request.adapter, workspace) if request.adapter else None
            outside = OutsideCode(check_out_recording(zoo, workspace, request.reference))
            work = partial(rehearse, workspace, folder, request.destination, tokenizer, adapter, request.options)
            zoo.pool.call(partial(work, outside, room_for(zoo.data, zoo.limits.quotas, destination.owner)))
    return Submission(
        request,
        inputs=inputs,
        writes=[destination.owner],
        warnings=warnings,
        key=digest([recipe, destination.key]),
        shortcut=partial(reuse, zoo, caller, destination, recipe),
    )


def _is_large_and_fits(source: Revision, target: str) -> bool:
    """A dry run of a large model takes seconds, so its job is left to find whatever else is wrong with the request."""
    found = source.architecture
    return (
        found is not None
        and found.tensors > _MOST_TENSORS_TO_REHEARSE
        and target in found.targets
        and found.targets[target].fits
    )


def _bytes_suffice(zoo: Zoo, settings: Settings, caller: Caller, request: ConversionRequest) -> bool:
    if request.reference is not None or _judge_of(request, settings):
        return False
    source = readable(zoo, caller, request.source)
    with zoo.data.workspace() as workspace:
        folder = zoo.check_out(source.reference, workspace)
        return zoo.pool.call(partial(verifies_without_torch, folder, read_options(request, source), request.options))


def resolve_defaults(
    zoo: Zoo, caller: Caller, request: F, needs_no_torch: Callable[[], bool] = lambda: False
) -> tuple[F, list[str]]:
    """Return the request with its tokenizer's revision fixed and `verify` as it will really be, and any warnings."""
    registry.format_of(request.to)  # This refuses a target that no format has.
    tokenizer = None if request.tokenizer is None else readable(zoo, caller, request.tokenizer).reference
    verify, warnings = request.verify or request.full_run, []
    # A GPU worker has its own torch.
    if verify and request.device == "cpu":
        try:
            require_torch("Verifying a conversion")
        except MissingDependencyError:
            if not needs_no_torch():
                if request.full_run or "verify" in request.model_fields_set:
                    raise
                verify, warnings = False, [_UNVERIFIED]
    return request.model_copy(update={"tokenizer": tokenizer, "verify": verify}), warnings


def _judge_of(request: ConversionRequest, settings: Settings) -> Judge | None:
    """A judge is a program that the server runs, so only its operator can name one."""
    python = settings.judge_for(request.to) if request.verify else None
    return None if python is None else Judge(str(python), "the server's judge", standing=True)


def recipe_of(request: ConversionRequest, settings: Settings, fingerprint: str | None = None) -> str:
    """Return a hash of all that decides a conversion's output, by which an equal conversion is recognised.

    A source that is a folder can change, so it comes with the `fingerprint` of its files.
    """
    # Older recipes have no `full_run`, and their outputs must still be recognised.
    options = request.options.model_dump(mode="json", exclude=None if request.full_run else {"full_run"})
    judge = _judge_of(request, settings)
    merged = [{"adapter": request.adapter}] if request.adapter else []
    checked_by = filter(None, [request.reference, judge and judge.python])
    return digest(
        [request.source, fingerprint, request.tokenizer, options, blockport.__version__, *merged, *checked_by]
    )


def _find_output(session: Session, caller: Caller, destination: ModelName, recipe: str) -> RevisionRow | None:
    """Find the output of an equal conversion, and prefer one that is a revision of `destination`."""
    query = select(RevisionRow).filter_by(recipe=recipe).join(RevisionRow.model).where(caller.reads(ModelRow.owner_key))
    return session.scalar(query.order_by(ModelRow.key != destination.key, RevisionRow.serial.desc()).limit(1))


def is_made(zoo: Zoo, caller: Caller, destination: ModelName, recipe: str) -> bool:
    """Tell whether the caller may read the output of an equal job, so that nothing need be written."""
    with zoo.data.database.read() as session:
        return _find_output(session, caller, destination, recipe) is not None


def reuse(
    zoo: Zoo, caller: Caller, destination: ModelName, recipe: str, session: Session
) -> tuple[ConversionResult, list[str]] | None:
    """Return the result of an earlier, equal conversion and any warnings. Another model's output is copied first."""
    row = _find_output(session, caller, destination, recipe)
    if row is None:
        return None
    wrote_a_card = CARD in _result(session, describe_revision(row)).report.files
    if row.model.key != destination.key:
        if wrote_a_card and has_own_card(session, row):  # That model's card has taken the place of the output's.
            return None
        ensure_model(session, destination)  # An equal request may hold this lock, to make the same copy.
        row = _find_output(session, caller, destination, recipe) or row
    if row.model.key != destination.key:
        return _result(session, publish_copy(zoo, session, row, destination, with_card=wrote_a_card)), []
    behind = f"{row.reference} is the output of this conversion. `main` stays at the model's newer revision."
    return _result(session, describe_revision(row)), [] if row is find_newest(session, destination) else [behind]


def _result(session: Session, revision: Revision) -> ConversionResult:
    stored = zip(revision.reports, find_report_lists(session, revision.reference), strict=False)
    report, lists = next((each.report, lists) for each, lists in stored if isinstance(each.report, ConversionReport))
    return ConversionResult(model=revision.model, revision=revision.revision, report=report, report_lists=lists)


def _run(run: Run, request: ConversionRequest) -> Publish:
    workspace, zoo = run.workspace, run.zoo
    # Only a batch makes a job with a path for its source: no model's name begins with a slash.
    if request.source.startswith("/"):
        roots = Roots.of(run.settings)
        place = roots.folder(request.source)
        recorded = Path(request.reference) if request.reference else None
        recipe = recipe_of(request, run.settings, roots.fingerprint(place, request.options, recorded))
        source, reference = roots.label(place), roots.label(recorded) if recorded else None
        folder = workspace.assemble(source, roots.files(place))
        recording = (
            workspace.assemble(source, {recorded.name: roots.recording(recorded)}) / recorded.name if recorded else None
        )
    else:
        recipe, source = recipe_of(request, run.settings), request.source
        folder, reference = zoo.check_out(source, workspace), request.reference
        recording = check_out_recording(zoo, workspace, reference)
    tokenizer = zoo.check_out(request.tokenizer, workspace) if request.tokenizer else None
    adapter = zoo.check_out(request.adapter, workspace) if request.adapter else None
    outside = OutsideCode(recording, _judge_of(request, run.settings))
    finished = finished_shards(run, recipe)
    room = room_for(zoo.data, zoo.limits.quotas, ModelName.parse(request.destination).owner)
    work = partial(
        convert, workspace, folder, request.destination, tokenizer, adapter, request.options, outside, room, finished
    )
    output = run.in_child(work, partial(keep_shard, run, recipe), torch=request.options.verify)

    warnings = output.report.summary.warnings + run.job.warnings + size_warnings(output.report.summary.files)
    report = output.report.updated(warnings=warnings, reference=reference)
    draft = Draft(
        ModelName.parse(request.destination),
        output.files,
        output.architecture,
        derivation=Derivation(source, request.tokenizer, request.options, recipe, report),
    )
    return partial(publish_once, zoo, draft, recipe)


def publish_once(zoo: Zoo, draft: Draft, recipe: str, session: Session) -> ConversionResult:
    """Equal conversions in different batches run as separate jobs, so one may have ended while this one ran."""
    ensure_model(session, draft.model)
    newest = find_newest(session, draft.model)
    revision = describe_revision(newest) if newest and newest.recipe == recipe else publish(zoo, session, draft)
    result = _result(session, revision)
    tally(session, "converted_bytes", result.report.target, amount=sum(result.report.files.values()))
    return result


CONVERSION = JobKind(
    name="conversion",
    route="/conversions",
    description="Queue a conversion of the revision that `source` names now. "
    "Its output becomes a revision of `destination`.\n\n"
    "If the same conversion is under way, that job is returned. If it has been made, the job has already succeeded.",
    request=ConversionRequest,
    result=ConversionResult,
    plan=_plan,
    run=_run,
    refusals={422: "An option is invalid, or the target cannot express the model."},
    counters={"converted_bytes": ("Bytes that conversions have published.", ["target"])},
    preload=[
        convert.__module__,
        "blockport.converters.formats.huggingface.reader",
        "blockport.converters.formats.huggingface.writer",
        "blockport.converters.tensors.evaluate",
    ],
    preload_with_torch=["blockport.converters.parity.checks"],
)
