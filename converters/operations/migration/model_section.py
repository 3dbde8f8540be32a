"""This module migrates the part of a config that describes the model."""

from dataclasses import dataclass, field, replace
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.draft import Draft, leaves
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.options import RevisionOptions
from blockport.converters.core.output import UnfitError
from blockport.converters.core.report import Origin
from blockport.converters.core.settings import omit_defaults, trace_native
from blockport.converters.formats import native
from blockport.converters.formats.fast_llm.config_reading.read_config import read_config
from blockport.converters.formats.fast_llm.config_writing.write_config import DIALECTS, Spelled, write_config
from blockport.converters.formats.fast_llm.metadata import CARRIED_KEY
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.dialects import SPLIT, V0_3, V0_4, Dialect
from blockport.converters.formats.fast_llm.writer import VERSIONS, model_type
from blockport.converters.operations.migration import training_keys
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.migration.outcome import Outcome
from blockport.converters.operations.migration.overrides import Overrides
from blockport.converters.operations.migration.partial import keep_stated
from blockport.converters.operations.migration.pretrained import Pretrained
from blockport.converters.operations.migration.shapes import Source
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import UnsupportedTargetError
from blockport.model.config.base import dotted

_ERAS = {V0_4.name: ("0.4",), V0_3.name: ("0.3 (early)",), SPLIT.name: ("0.2-split", "0.2")}
_WITHOUT_MEANING = {"type", "initialization"}


@dataclass(frozen=True)
class _Result:
    document: dict[str, Any]
    settings: Draft
    """This holds the target's settings, at the paths that they have in the document."""
    to_do: dict[str, str] = field(default_factory=dict)


def migrate_model(source: Source, options: MigrateOptions, overrides: Overrides | None = None) -> Outcome:
    """Migrate the model, and leave the rest of the document as it is. A partial config for 0.4 needs `overrides`."""
    if overrides:
        source = replace(source, model=replace(source.model, base_model=overrides.with_implied_keys()))
    checkpoint, runtime = _read(source, options, overrides.pretrained if overrides else None)
    dialect = DIALECTS.get(options.to)
    try:
        if dialect:
            spelled = write_config(checkpoint.fork(), dialect, weights=False)
            result, cautions = _to_fast_llm(source, spelled, runtime, dialect, overrides), spelled.cautions
        else:
            result, cautions = _to_native(source, checkpoint.fork(), runtime), []
    except UnfitError as error:
        fitting = ["blockport", *(target for target in DIALECTS if _fits(checkpoint, DIALECTS[target]))]
        raise UnsupportedTargetError(
            f"{options.to} cannot hold this model: {'; '.join(error.obstacles[:5])}. "
            f"Formats that fit: {', '.join(fitting)}. Choose one of those."
        ) from None

    log, changes, document = result.settings.log, result.settings.changes(), result.document
    if not (overrides and overrides.has_adapted) and _is_current(source, checkpoint, dialect, result.settings):
        changes, document, log = [], source.document, checkpoint.log
    return Outcome(checkpoint.origin, document, changes, result.to_do, [*log.notes], log.warnings + cautions)


def _read(source: Source, options: RevisionOptions, pretrained: Pretrained | None) -> tuple[Checkpoint, Draft]:
    """Return the model as a checkpoint of placeholder tensors, and the keys of its section beside `base_model`."""
    name, model = source.model.name, source.model
    if source.kind == "native":
        document = source.document
        config = native.parse_config(document, name)
        trace, era, carried = (
            trace_native(config, name),
            str(native.FORMAT_VERSION),
            native.parse_carried(document, name),
        )
        dtype = carried.get(CARRIED_KEY, {}).get("compute_dtype")
        runtime = Draft.of({"distributed": {"compute_dtype": dtype}} if dtype else {}, trace.log)
    else:
        log = ConversionLog(name)
        prefix = "" if source.kind == "base_model" else f"{source.prefix}base_model."
        provenance = source.provenance(options)
        if pretrained and pretrained.has_mamba and "decoder" in model.base_model:
            provenance.since(eras.MAMBA_1_REMOVED)  # The config's `mamba` is the checkpoint's.
        reading = read_config(model.base_model, provenance, log, prefix)
        if reading.extras.get("peft.type") != "lora":
            reading.extras.drop("peft", "It is the default.")
        sections = {
            "type": model.names_its_type and model.model_type,
            "distributed": model.distributed,
            "multi_stage": model.multi_stage,
        }
        runtime = Draft.read({key: value for key, value in sections.items() if value}, log, source.prefix)
        training_keys.check_data_types(runtime)
        config, trace, era = reading.config, reading.trace, reading.provenance.era
        carried = {CARRIED_KEY: {"settings": reading.extras.plain(), "compute_dtype": model.compute_dtype}}
    tensors = {key: LazyTensor.constant(spec.shape, FLOAT32) for key, spec in config.tensors().items()}
    return Checkpoint(Origin(path=name, format=source.kind, era=era), config, tensors, trace, carried=carried), runtime


def _fits(checkpoint: Checkpoint, dialect: Dialect) -> bool:
    try:
        write_config(checkpoint.fork(), dialect, weights=False)
    except UnfitError:
        return False
    return True


def _to_fast_llm(
    source: Source, spelled: Spelled, runtime: Draft, dialect: Dialect, overrides: Overrides | None
) -> _Result:
    log, base_model = spelled.checkpoint.log, spelled.base_model
    if dialect is V0_4 and spelled.checkpoint.config.head.logits_scale_factor != 1:
        _settle_logit_scale(base_model, source.partial)
    kind, to_do = model_type(base_model), {}
    if overrides:
        to_do = overrides.place(base_model)
        log.note("This config takes its architecture from `pretrained`, so only the keys that it sets were migrated.")
    elif source.partial:
        keep_stated(base_model)
        log.note(
            "This config takes its architecture from `pretrained`, so only the keys that it sets were migrated. "
            "Convert that model to the same target, and check that the blocks named here are those that `inspect` "
            "shows for it."
        )
    if source.kind == "base_model":
        return _Result(base_model.plain(), base_model)

    model = base_model.new()
    if "type" in runtime or (kind != "gpt" and source.kind != "training") or source.kind == "metadata":
        model.set(
            "type",
            kind,
            "Hybrids are now of type gpt." if runtime.get("type") == "hybrid_ssm" else None,
            runtime.sources("type"),
        )
    if base_model.tree or not source.partial:
        model.put("base_model", base_model)
    model.merge(Draft(log, {key: node for key, node in runtime.copy().tree.items() if key != "type"}))
    training_keys.migrate_runtime(model, dialect)

    settings = model.new()
    if source.kind == "training":
        if model.tree or source.document.get("model"):
            settings.put("model", model)
        if source.document.get("reference_models") and dialect is not V0_4:
            log.warn("reference_models is left as it is: migrate the `model` section of each entry on its own.")
        return _Result({**source.document, **settings.plain()}, settings, to_do)
    if source.kind != "metadata":
        return _Result(model.plain(), model)
    log.warn(
        "This metadata has no tensor index, because the tensors change too. `blockport convert` migrates both: never "
        "put migrated metadata beside old weights."
    )
    settings.put("config", model)
    header = {
        "fast_llm_version": VERSIONS[dialect.name],
        "model": kind,
        "format": "fast_llm",
        "shards": source.model.shards,
    }
    return _Result({**header, **settings.plain(), "metadata": source.model.free_form}, settings)


def _settle_logit_scale(base_model: Draft, partial: bool) -> None:
    if partial:
        reason = "The converted pretrained model has the scale in its final norm."
        base_model.set("head.logits_scale_factor", 1.0, reason)
        base_model.log.warn(f"logits_scale_factor is now 1. {reason} Keeping it would apply it twice.")
        return
    # The named loss also marks the config as one for 0.4, should it be migrated again.
    base_model.default("head.losses", {"cross_entropy": {"type": "label"}})
    base_model.log.warn(
        "Fast-LLM 0.4 applies logits_scale_factor to the training loss as before, but no longer to the logits of "
        "inference. To train on from a converted checkpoint, whose final norm holds the scale, set it to 1."
    )


def _to_native(source: Source, checkpoint: Checkpoint, runtime: Draft) -> _Result:
    settings = omit_defaults(checkpoint.draft(), checkpoint.config)
    own = checkpoint.carried.get(CARRIED_KEY, {})
    kept = checkpoint.draft(own.get("settings") or {})
    if any(True for _ in leaves(kept.tree)):
        settings.put(f"carried.{CARRIED_KEY}.settings", kept)
    if dtype := own.get("compute_dtype"):
        sources = runtime.sources("distributed.training_dtype", "distributed.compute_dtype")
        settings.set(f"carried.{CARRIED_KEY}.compute_dtype", dtype, "Kept for a later Fast-LLM target.", sources)
    Draft(settings.log, runtime.copy().tree).drop(runtime, "A native config describes the model alone.")
    header: dict[str, Any] = {"model_type": native.MODEL_TYPE, "format_version": native.FORMAT_VERSION}
    if source.kind == "training":
        others = [key for key in source.document if key != "model" and not (source.partial and key == "pretrained")]
        if others:
            settings.log.note(f"A native config describes the model alone, so it has no {', '.join(map(str, others))}.")
    if source.partial:
        keep_stated(settings)
        header["pretrained"] = source.document["pretrained"]
        settings.log.warn(
            "This config takes its architecture from `pretrained`, so the result is incomplete. "
            "Run `blockport convert` on that model to get a complete config."
        )
    return _Result({**header, **settings.plain()}, settings)


def _is_current(source: Source, checkpoint: Checkpoint, dialect: Dialect | None, settings: Draft) -> bool:
    """Return whether the source is already written for the target, in which case its text is left as it is."""
    if dialect is None or source.kind == "native":
        return dialect is None and source.kind == "native"
    hybrid = any(key.endswith("hybrid_block_layout") for key in checkpoint.log.source)
    if checkpoint.origin.era not in _ERAS[dialect.name][: 1 if hybrid else None]:
        return False
    if source.kind == "metadata" and source.model.version != VERSIONS[dialect.name]:
        return False
    written = {dotted(path): leaf.value for path, leaf in leaves(settings.tree)}
    return all(
        written[path] == value if path in written else value is None or _WITHOUT_MEANING.intersection(path.split("."))
        for path, value in checkpoint.log.source.items()
    )
