"""transformers keeps the normalisation of images in a processor's files, and the native config in the model's."""

from collections.abc import Iterator, Mapping
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.draft import Draft
from blockport.converters.core.settings import differing_values
from blockport.converters.formats.huggingface.templates.encoder import token_edge
from blockport.converters.formats.huggingface.templates.parts import round_up
from blockport.converters.formats.huggingface.tokenizer import has_tokenizer, read_vocabulary
from blockport.converters.io.documents import dump_json, read_document
from blockport.converters.io.source import Source
from blockport.converters.rewrites.encoder import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE
from blockport.errors import BlockportError, ConfigError
from blockport.model.config import VisionEncoderConfig
from blockport.model.config.base import InvalidConfigError
from blockport.model.config.section import known
from blockport.model.config.vision import CHANNELS, ENCODER, ImageNormalizationConfig

_NESTED = "image_processor"
_PATH = f"{ENCODER}.normalization"
_ROW_TOKENS = {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}


def _find(files: Mapping[str, Source]) -> tuple[str, dict[str, Any], dict[str, Any]] | None:
    """Return the file that transformers takes the image settings from, its content, and those settings within it."""
    if PROCESSOR_FILE in files and isinstance((document := read_document(files[PROCESSOR_FILE])).get(_NESTED), dict):
        return PROCESSOR_FILE, document, document[_NESTED]
    if IMAGE_PROCESSOR_FILE in files:
        document = read_document(files[IMAGE_PROCESSOR_FILE])
        return IMAGE_PROCESSOR_FILE, document, document
    return None


def _parse(settings: Mapping[str, Any], where: object) -> ImageNormalizationConfig:
    values: dict[str, Any] = {"mean": settings.get("image_mean"), "std": settings.get("image_std")}
    if not settings.get("do_normalize", True):
        values = {"mean": 0.0, "std": 1.0}
    values = {name: [each] * CHANNELS if isinstance(each, int | float) else each for name, each in values.items()}
    factor = settings.get("rescale_factor") if settings.get("do_rescale", True) else 1
    values["scale"] = float(f"{1 / factor:.12g}") if isinstance(factor, int | float) and factor else factor
    try:
        return ImageNormalizationConfig.parse({name: each for name, each in values.items() if each is not None})
    except InvalidConfigError:
        raise ConfigError(
            f"{where}: expected {CHANNELS} numbers in image_mean, {CHANNELS} positive ones in image_std and a positive "
            f"rescale_factor, found {values!r:.200}. Correct that file, or move it away."
        ) from None


def with_normalization(checkpoint: Checkpoint, remembered: VisionEncoderConfig | None) -> Checkpoint:
    """Take the normalisation from the processor's files, or else from the encoder that an export `remembered`."""
    if (vision := checkpoint.config.vision_encoder) is None:
        return checkpoint
    if found := _find(checkpoint.side_files):
        normalization, reason = _parse(found[2], checkpoint.side_files[found[0]]), f"{found[0]} states it."
        if remembered and any(differing_values(normalization, remembered.normalization)):
            checkpoint.log.warn(
                f"{found[0]} normalises images otherwise than the embedded Fast-LLM metadata says that training did, "
                "and was obeyed. To keep the values of training, move that file away."
            )
    elif remembered:
        normalization, reason = remembered.normalization, "The embedded Fast-LLM metadata states it."
    else:
        checkpoint.log.warn(
            f"There is no {IMAGE_PROCESSOR_FILE}, so images are taken to be normalised as for CLIP. "
            "If they are not, put that file beside the model's config."
        )
        return checkpoint
    trace = checkpoint.trace.copy()
    for name, value in normalization.model_dump().items():
        trace.set(f"{_PATH}.{name}", value, reason)
    config = checkpoint.config.replace(vision_encoder=vision.replace(normalization=normalization))
    return checkpoint.replace(config=config, trace=trace)


def processor_files(checkpoint: Checkpoint, native: Draft, keys: Draft, edge_key: str) -> dict[str, bytes]:
    """Return the processor's files that an export lacks, or must have with another normalisation.

    The limit on an image's sides in `keys` is raised until it covers every image that the processor gives.
    """
    vision = known(checkpoint.config.vision_encoder)
    token, limit = token_edge(vision), keys.get(edge_key)
    files, log, wanted = checkpoint.side_files, checkpoint.log, vision.normalization
    stated: dict[str, Any] = {"do_rescale": True, "rescale_factor": 1 / wanted.scale}
    stated |= {"do_normalize": True, "image_mean": wanted.mean, "image_std": wanted.std}
    documents = {}
    if found := _find(files):
        name, document, settings = found
        if any(differing_values(_parse(settings, files[name]), wanted)):
            log.warn(f"{name} normalises images otherwise than the model's config says, so it got the config's values.")
            settings.update(stated)
            documents[name] = document
        edge = max(_sides(settings.get("size")), default=0)
    else:
        name, edge = IMAGE_PROCESSOR_FILE, max(limit - limit % token, token)
        documents[name] = {
            "image_processor_type": "PixtralImageProcessor",
            "processor_class": "PixtralProcessor",
            "patch_size": {"height": vision.embeddings.patch_height, "width": vision.embeddings.patch_width},
            "size": {"longest_edge": edge},
            **stated,
        }
    if (needed := round_up(edge, token)) > limit:
        keys.set(edge_key, needed, f"{name} gives images with sides of up to {needed} pixels.")
    if PROCESSOR_FILE not in files and has_tokenizer(files):
        documents[PROCESSOR_FILE] = _describe_processor(checkpoint, vision)
    log.keep(native.sources(_PATH), name, "transformers keeps it in the processor.")
    return {name: dump_json(document).encode() for name, document in documents.items()}


def _sides(size: object) -> list[int]:
    """A processor states a size as one number, or by names such as `height` and `longest_edge`."""
    return [each for each in (size.values() if isinstance(size, dict) else [size]) if type(each) is int]


def warn_of_mismatches(source: Checkpoint, output: Checkpoint) -> None:
    """Warn where a processor that travels with the model would prepare images or prompts for another one."""
    try:
        problems = list(_mismatches(source.side_files, output))
    except BlockportError as error:
        output.log.warn(f"The processor could not be compared with the model: {error}")
        return
    if problems:
        output.log.warn(
            f"The processor does not fit the model: {'; '.join(problems)}. Correct it in the output before you use it."
        )


def _mismatches(files: Mapping[str, Source], output: Checkpoint) -> Iterator[str]:
    vision = known(output.config.vision_encoder)
    outer = read_document(files[PROCESSOR_FILE]) if PROCESSOR_FILE in files else {}
    sections = [(PROCESSOR_FILE, outer)]
    if found := _find(files):
        name, _, settings = found
        sections.append((name, settings))
        # An export that has corrected this file no longer has it among its side files.
        if name in output.side_files and any(differing_values(_parse(settings, files[name]), vision.normalization)):
            yield f"{name} normalises images otherwise than {_PATH} says"
    height, width = vision.embeddings.patch_height, vision.embeddings.patch_width
    for name, settings in sections:
        if (sides := set(_sides(settings.get("patch_size")))) and sides != {height, width}:
            yield f"{name} has a patch_size of {settings['patch_size']!s:.80}, and the model one of {height} by {width}"
    merged = vision.merger.size if vision.merger else 1
    if outer and (stated := outer.get("spatial_merge_size", 1)) != merged:
        yield f"{PROCESSOR_FILE} has a spatial_merge_size of {stated!s:.80}, and the model one of {merged}"
    text, index = outer.get("image_token"), vision.image_token_index
    if isinstance(text, str) and index is not None and has_tokenizer(files):
        ids = read_vocabulary(files).ids
        # Some kinds of vocabulary do not state the text of every token.
        if ids.get(text) != index and (text in ids or index in ids.values()):
            yield f"the image_token of {PROCESSOR_FILE}, {text!r:.80}, is not token {index}, which the model expects"


def _describe_processor(checkpoint: Checkpoint, vision: VisionEncoderConfig) -> dict[str, Any]:
    """Describe the processor that puts image tokens into a prompt. It knows them by their text."""
    ids = read_vocabulary(checkpoint.side_files).ids
    token = next((text for text, index in ids.items() if index == vision.image_token_index), None)
    if token is None:
        checkpoint.log.warn(
            f"The tokenizer has no token {vision.image_token_index}, which stands for images, so the processor cannot "
            "put images into a prompt. Add that token, and name it as image_token in processor_config.json."
        )
    marks = {name: text if text in ids else "" for name, text in _ROW_TOKENS.items()}
    checkpoint.log.note(
        f"The new {PROCESSOR_FILE} ends an image's rows with {marks['image_break_token'] or 'nothing'} and its last "
        f"row with {marks['image_end_token'] or 'nothing'}. Change that there if the training data differed."
    )
    return {
        "processor_class": "PixtralProcessor",
        "patch_size": vision.embeddings.patch_height,
        "spatial_merge_size": vision.merger.size if vision.merger else 1,
        **({"image_token": token} if token else {}),
        **marks,
    }
