"""This module reads a Hugging Face folder. Code that it holds is never run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from blockport.converters.containers.folder import INDEX_FILE, side_files
from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.draft import Draft, cause_of, leaves
from blockport.converters.core.log import IMPLIED, ConversionLog
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import Origin
from blockport.converters.formats.huggingface import fp8
from blockport.converters.formats.huggingface.carried import CARRIED_KEY, Carried, tagged
from blockport.converters.formats.huggingface.compare import differences
from blockport.converters.formats.huggingface.families import READABLE, STOCK, mamba_ssm, vision
from blockport.converters.formats.huggingface.idle import with_idle_keys
from blockport.converters.formats.huggingface.templates.encoder import OUTER, text_only_advice
from blockport.converters.formats.huggingface.templates.family import Family, Restored
from blockport.converters.formats.huggingface.templates.keys import Keys, parse_keys
from blockport.converters.formats.huggingface.vision.language import (
    respell_text,
    take_language,
    text_settings,
    warn_of_differences,
)
from blockport.converters.formats.huggingface.vision.nesting import unnest
from blockport.converters.formats.huggingface.vision.processor import with_normalization
from blockport.converters.formats.huggingface.weights import read_weights, restore
from blockport.converters.formats.native import CONFIG_FILE, MODEL_TYPE, TOKEN_KEYS, parse_carried
from blockport.converters.formats.wrappers import unwrap
from blockport.converters.io.documents import parse_document, read_document
from blockport.converters.io.source import Source
from blockport.converters.rewrites.encoder import leave_behind, why_left
from blockport.errors import AmbiguousCheckpointError, BlockportError, CheckpointError, ConfigError
from blockport.model.config import ModelConfig
from blockport.model.config.vision import ENCODER

if TYPE_CHECKING:
    from blockport.converters.formats.fast_llm.embedded import Embedded

_ABOUT_THE_FILES = (
    *("model_type", "architectures", "architecture", "auto_map", "dtype", "torch_dtype"),
    *("transformers_version", "transformers_weights", "_name_or_path", "_attn_implementation_autoset"),
)


def family_of(document: Mapping[str, Any], path: object, *, text_only: bool = False) -> Family:
    """Find the family of a config. For a vision-language model, it is that of the text model, with the encoder."""
    if mamba_ssm.detect(document):
        return mamba_ssm.MAMBA_SSM
    text = text_settings(document)
    name = (text or document).get("model_type")
    if name == "mistral" and (text or document).get("layer_types"):
        name = "ministral"  # transformers does the same.
    if not isinstance(name, str) or name not in READABLE:
        found = "none" if name is None else f"{name!r:.80}"
        names = READABLE if text else (MODEL_TYPE, *READABLE, *vision.READABLE)
        raise CheckpointError(
            f"{path}: expected a {'text_config.' * bool(text)}model_type among {', '.join(names)}; found {found}. "
            "Name a model of one of these types."
        )
    outer = str(document.get("model_type"))
    if text is None or text_only or (outer == "apriel2" and document.get(ENCODER) is None):
        return READABLE[name]
    if whole := next((each for each in vision.READABLE.get(outer, ()) if each.name == name), None):
        return whole
    problem = f"{outer} around {name}" if outer in vision.READABLE else f"the vision encoder of {outer:.80}"
    raise CheckpointError(f"{path}: blockport cannot convert {problem}. {text_only_advice()}.")


def _open(document: Mapping[str, Any], path: object, text_only: bool) -> tuple[Family, Keys, bool]:
    """Return a config's family and its keys. The flag says that only the language model of a larger one is read."""
    family, keys = family_of(document, path, text_only=text_only), parse_keys(document, str(path))
    if text_settings(document) is None:
        return family, keys, False
    keys = unnest(keys, _ABOUT_THE_FILES)
    if family.encoder is None:
        keys.drop(OUTER, why_left())
        respell_text(str(document.get("model_type")), keys)
    return family, keys, family.encoder is None


def check_config(config: Source, *, text_only: bool = False) -> None:
    """Refuse a model for what its config says, before its weights are fetched."""
    if (document := read_document(config)).get("model_type") != MODEL_TYPE:
        family, keys, _ = _open(document, config, text_only)
        if family.name in STOCK:
            fp8.read_blocks(keys)
            family.read(keys)


def read(folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
    path = folder / CONFIG_FILE
    return interpret(folder, path, read_document(path), lambda: read_weights(folder, names), options)


def embedding_names(family: Family) -> list[str]:
    return [name for each in family.spellings for name in (each.words, each.words.removeprefix(each.root))]


def interpret(
    folder: Source,
    path: Source,
    document: dict[str, Any],
    weights: Callable[[], tuple[Weights, list[str], Mapping[str, str]]],
    options: ReadOptions,
) -> Checkpoint:
    """Read a model from its config, and from a function that returns its tensors, their files and their header."""
    family, keys, partial = _open(document, path, bool(options.text_only))
    keys.require("transformers_weights", None, "only the usual names of weight files are read")
    quantised, blocks = bool(keys.plain().get("quantization_config")), fp8.read_blocks(keys)
    stated: tuple[ModelConfig, Draft] | ConfigError
    try:
        stated = family.read(keys)
    except ConfigError as error:
        # The metadata of an export may yet supply what the config lacks.
        if not (folder / INDEX_FILE).is_file():
            raise
        stated = error
    stored, used, header = weights()
    carried = parse_carried({"carried": parse_document(header.get(MODEL_TYPE, "{}"), folder / used[0])}, path)

    embedded = _embedded(folder, header, document, options, keys.log)
    plain = unwrap(stored, embedding_names(family), keys.log, path)
    wide = fp8.widen(plain, blocks, keys.log)
    tensors = wide.tensors
    others: Weights = {}
    if partial:
        family, tensors, others = take_language(family, tensors)
        embedded = embedded and _without_encoder(embedded)
    restored, trace, faithful = _settle(family, stated, embedded, tensors, keys.log, path)
    if family.name in STOCK and keys.get("auto_map"):
        keys.log.warn(
            f"The config names code of its own, which was not run: it is read as the stock {family.model_type}."
        )
    if "architecture" in document and not embedded and "m2d" in restored.config.blocks:
        keys.log.warn("Fast-LLM 0.3.0 exported ssm_cfg.activation as identity even where it had used silu. Check it.")
    files, left = side_files(folder, {CONFIG_FILE, *used})
    if wide.count and fp8.MODELOPT_FILE in files:
        del files[fp8.MODELOPT_FILE]
        left += (Dropped(fp8.MODELOPT_FILE, "It describes a quantisation that the output does not have."),)
    as_stored = plain.keys() == stored.keys() and not wide.count and not quantised
    kind = "mamba_ssm" if family is mamba_ssm.MAMBA_SSM else CARRIED_KEY
    checkpoint = Checkpoint(
        origin=Origin(path=str(folder), format=kind, era=str(document["model_type"]) if partial else family.model_type),
        config=restored.config,
        tensors=family.finish_tensors(keys, restored.config, restored.tensors),
        trace=trace,
        stored=stored,
        dropped=restored.dropped + wide.dropped + left,
        side_files=files,
        carried={**(embedded.carried if embedded else {}), **carried},
        stock=family.name in STOCK and faithful and restored.as_transformers_reads and as_stored,
        widened=bool(wide.count),
    )
    unused = _carry(family, keys, restored.spelling, complete=not isinstance(stated, ConfigError))
    if not isinstance(stated, ConfigError):
        unused = with_idle_keys(unused, family, keys, *stated)
    if partial:
        warn_of_differences(checkpoint.origin.era, checkpoint.config, keys.log)
        checkpoint = leave_behind(checkpoint, others)
    for caveat in family.caveats(checkpoint.config) if family.encoder else ():
        keys.log.warn(caveat)
    return with_normalization(unused.put_into(checkpoint), embedded.config.vision_encoder if embedded else None)


def _without_encoder(embedded: "Embedded") -> "Embedded":
    embedded.trace.drop(ENCODER, why_left())
    return replace(embedded, config=embedded.config.replace(vision_encoder=None))


def _embedded(
    folder: Source, header: Mapping[str, str], document: Mapping[str, Any], options: ReadOptions, log: ConversionLog
) -> "Embedded | None":
    from blockport.converters.formats.fast_llm.embedded import read_embedded

    try:
        return read_embedded(folder, header, document, options)
    except AmbiguousCheckpointError:
        raise
    except BlockportError as error:
        log.warn(f"The embedded Fast-LLM metadata cannot be read, so what the export dropped stays lost: {error}")
        return None


def _settle(
    family: Family,
    stated: tuple[ModelConfig, Draft] | ConfigError,
    embedded: "Embedded | None",
    stored: Weights,
    log: ConversionLog,
    path: Source,
) -> tuple[Restored, Draft, bool]:
    """Choose between `config.json` and embedded metadata. The flag says that they describe the same model."""
    if isinstance(stated, ConfigError):
        if embedded is None or embedded.edited:
            raise stated
        lost = [f"the config alone is refused ({cause_of(stated)})"]
    else:
        found = differences(embedded.config, stated[0]) if embedded else []
        lost = [difference.against(CONFIG_FILE) for difference in found]
        if embedded is None or not lost:
            return restore(family, stated[0], stored, log, path), stated[1], True
    summary = "; ".join(lost[:8]) + ("; and more" if len(lost) > 8 else "")
    try:
        if embedded.edited:
            raise CheckpointError(f"{', '.join(embedded.edited)} changed after the export.")
        restored = restore(family, embedded.config, stored, log, path)
    except CheckpointError as error:
        if isinstance(stated, ConfigError):
            raise stated from None
        log.warn(f"The embedded Fast-LLM metadata, in which {summary}, was not used: {error}")
        return restore(family, stated[0], stored, log, path), stated[1], True
    log.note(f"Settings that the export dropped were restored from its embedded Fast-LLM metadata: {summary}.")
    replaced = [source for source in log.source if source.partition(".")[0] not in _ABOUT_THE_FILES]
    log.keep(replaced, IMPLIED, "The embedded Fast-LLM metadata was read in its place.")
    inner = embedded.trace.log
    log.source.update(inner.source)
    log.dropped.update(inner.dropped)
    log.keyless = {source: fate for source, fate in log.keyless.items() if source not in inner.source}
    log.keyless.update(inner.keyless)
    log.notes += inner.notes
    log.warnings += inner.warnings
    return restored, Draft(log, embedded.trace.tree), False


def _carry(family: Family, keys: Keys, spelling: str | None, *, complete: bool) -> Carried:
    """Collect the settings that the model does not use. Unknown keys count only if the config was read `complete`."""
    keys.log.carry(keys.sources("model_type"), "Hugging Face")
    keys.drop(_ABOUT_THE_FILES, "It describes the source's files.")
    ids = {
        name: keys.get(name) if name in keys else usual
        for name, usual in zip(TOKEN_KEYS, family.token_ids, strict=True)
    }
    stated = keys.get(family.context_key) is not None
    context = keys.count(family.context_key, 1) if stated else family.context_length
    settings = keys.unasked() if complete else {}
    unused = [source for name in settings for _, leaf in leaves(keys.tree[name]) for source in leaf.sources]
    keys.log.carry([*keys.sources(*TOKEN_KEYS, family.context_key), *unused], "Hugging Face")
    data = {"model_type": family.name, "context_length": context, **ids, "settings": tagged(settings)}
    wrapper = family.encoder and family.encoder.name
    return Carried.parse({**data, "spelling": spelling, "wrapper": wrapper}, keys.log.name)
