"""This rewrite takes the language model out of a vision-language model. The logits of text stay as they are."""

from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.model.config.vision import ENCODER

IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, "video_preprocessor_config.json")


def why_left() -> str:
    return f"It is no part of the language model, which {option('text_only')} takes alone."


def drop_encoder(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the vision encoder, if there is one, with its Adam moments."""
    if checkpoint.config.vision_encoder is None:
        return checkpoint
    config = checkpoint.config.replace(vision_encoder=None)
    kept, trace = config.tensors(), checkpoint.trace.copy()
    trace.drop(ENCODER, why_left())
    moments = {
        f"{moment}:{name}": tensor
        for moment, tensors in checkpoint.moments.items()
        for name, tensor in tensors.items()
        if name not in kept
    }
    language = checkpoint.replace(
        config=config,
        tensors={name: checkpoint.tensors[name] for name in kept},
        moments={moment: {name: tensors[name] for name in kept} for moment, tensors in checkpoint.moments.items()},
        trace=trace,
        dropped=(*checkpoint.dropped, *(Dropped(name, why_left(), tensor) for name, tensor in moments.items())),
    )
    return leave_behind(language, {name: tensor for name, tensor in checkpoint.tensors.items() if name not in kept})


def leave_behind(checkpoint: Checkpoint, tensors: Weights) -> Checkpoint:
    """Name these tensors and the processor's files as dropped. The checkpoint's config no longer calls for them."""
    files = [name for name in PROCESSOR_FILES if name in checkpoint.side_files]
    modules = dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in tensors)
    if tensors:
        size = sum(tensor.nbytes for tensor in tensors.values())
        checkpoint.log.note(
            f"Took the language model alone, and left behind {some(modules)} ({len(tensors)} tensors, {size:,} bytes)"
            + (f", with {some(files)}." if files else ".")
        )
    dropped = [Dropped(name, why_left(), tensors.get(name)) for name in (*tensors, *files)]
    return checkpoint.replace(
        dropped=(*checkpoint.dropped, *dropped),
        side_files={name: file for name, file in checkpoint.side_files.items() if name not in files},
        stock=False,
    )
