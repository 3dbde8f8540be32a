"""A user can add what a checkpoint lacks: a tokenizer, a context length, and modelling files."""

from blockport.converters.containers.folder import side_files
from blockport.converters.core.checkpoint import Checkpoint, Dropped
from blockport.converters.core.option_names import option
from blockport.converters.core.options import StrPath
from blockport.converters.formats.hub_files import locate
from blockport.converters.formats.huggingface.carried import Carried
from blockport.converters.formats.huggingface.tokenizer import (
    EXPECTED,
    has_tokenizer,
    is_tokenizer_file,
    read_token_ids,
    read_vocabulary,
    states_its_class,
    tokenizer_files,
)
from blockport.converters.io.documents import read_optional
from blockport.converters.io.source import Source
from blockport.converters.rewrites.encoder import PROCESSOR_FILES
from blockport.errors import UsageError

_CLASS_KEY = "tokenizer_class"


def supplement(
    checkpoint: Checkpoint,
    tokenizer: StrPath | Source | None,
    context_length: int | None,
    modeling_files: StrPath | None,
) -> Checkpoint:
    if tokenizer:
        folder = locate(
            tokenizer,
            lambda name: is_tokenizer_file(name) or name in ("config.json", *PROCESSOR_FILES) or name.endswith(".py"),
        )
        checkpoint = _with_processor(_with_tokenizer(checkpoint, folder), folder)
    if modeling_files:
        checkpoint = _with_modeling_files(checkpoint, locate(modeling_files, lambda name: name.endswith(".py")))
    return _with_context_length(checkpoint, context_length) if context_length else checkpoint


def _with_context_length(checkpoint: Checkpoint, length: int) -> Checkpoint:
    embeddings = checkpoint.config.embeddings
    if embeddings.position_embeddings.enabled and length != embeddings.num_position_embeddings:
        raise UsageError(
            f"The context length of this model is that of its learned position table, "
            f"{embeddings.num_position_embeddings:,}, so it cannot be {length:,}. Leave out {option('context_length')}."
        )
    carried = Carried.of(checkpoint)
    if carried.context_length not in (None, length):
        checkpoint.log.note(f"The context length is {length:,} as asked, in place of {carried.context_length:,}.")
    return carried.model_copy(update={"context_length": length}).put_into(checkpoint)


def _with_modeling_files(checkpoint: Checkpoint, folder: Source) -> Checkpoint:
    """The modelling files are copied as plain files, and never run."""
    files = {name: each for name, each in side_files(folder, ())[0].items() if name.endswith(".py") and "/" not in name}
    if not any(name.startswith("modeling_") for name in files):
        raise UsageError(
            f"{folder}: expected a folder with a modeling_*.py file, found none. "
            "Give --modeling-files the folder that holds the model's code."
        )
    files.pop("__init__.py", None)
    return checkpoint.replace(side_files={**checkpoint.side_files, **files})


def _with_tokenizer(checkpoint: Checkpoint, folder: Source) -> Checkpoint:
    """The new tokenizer replaces the checkpoint's own, with its chat template, generation config and token ids."""
    files = tokenizer_files(side_files(folder, ())[0])
    if not has_tokenizer(files):
        raise UsageError(
            f"{folder}: expected a tokenizer ({EXPECTED}), found none. "
            f"Give {option('tokenizer')} a folder that holds one."
        )
    documents = [config.file()] if (config := folder / "config.json").is_file() else []
    vocabulary = read_vocabulary(files)
    _check_size(checkpoint, vocabulary.size, folder)
    old = tokenizer_files(checkpoint.side_files)
    kept = {name: path for name, path in checkpoint.side_files.items() if name not in old}
    dropped = [Dropped(name, "Replaced by the tokenizer that was named.") for name in sorted(old)]
    before = Carried.of(checkpoint)
    settings = {name: value for name, value in before.settings.items() if name != _CLASS_KEY}
    if not states_its_class(files):
        settings |= _class_setting(checkpoint, folder)
    ids = read_token_ids(folder, vocabulary.ids)
    carried = Carried.parse({**before.model_dump(), **ids, "settings": settings}, folder)
    return carried.put_into(checkpoint).replace(
        documents=(*checkpoint.documents, *documents),
        side_files={**kept, **files},
        dropped=(*checkpoint.dropped, *dropped),
    )


def _with_processor(checkpoint: Checkpoint, folder: Source) -> Checkpoint:
    """A processor knows its tokenizer's image tokens, so one that lies beside the new tokenizer comes with it."""
    files = {name: folder / name for name in PROCESSOR_FILES if (folder / name).is_file()}
    if not (files and checkpoint.config.vision_encoder):
        return checkpoint
    kept = {name: file for name, file in checkpoint.side_files.items() if name not in PROCESSOR_FILES}
    old = [
        Dropped(name, "Replaced by the processor that was named.") for name in checkpoint.side_files if name not in kept
    ]
    return checkpoint.replace(side_files=kept | files, dropped=(*checkpoint.dropped, *old))


def _class_setting(checkpoint: Checkpoint, folder: Source) -> dict[str, str]:
    """Older tokenizers leave their class to the config of their model, which does not come along."""
    config = read_optional(folder / "config.json")
    stated = config.get(_CLASS_KEY) or ("GPT2Tokenizer" if config.get("model_type") == "gpt2" else None)
    if isinstance(stated, str):
        return {_CLASS_KEY: stated}
    checkpoint.log.warn(
        f"The tokenizer of {folder} names no class, so transformers will choose one by the output's type. "
        f"If that is another kind of tokenizer, set {_CLASS_KEY} in the output's tokenizer_config.json."
    )
    return {}


def _check_size(checkpoint: Checkpoint, size: int | None, folder: Source) -> None:
    rows = checkpoint.config.embeddings.vocab_size
    if size is None:
        checkpoint.log.warn(
            f"Only the code of the tokenizer in {folder} knows its size, and that was not run. "
            f"Check that it has at most {rows:,} tokens."
        )
    elif size > rows:
        raise UsageError(
            f"{folder}: expected a tokenizer with a vocabulary of at most {rows:,} tokens, as the model has, "
            f"found {size:,}. Name the tokenizer that the model was trained with."
        )
    elif size < rows:
        # Padding for parallelism adds a few hundred rows at most.
        say = checkpoint.log.note if rows - size < min(1024, rows / 4) else checkpoint.log.warn
        say(f"The tokenizer has {size:,} tokens and the model's vocabulary {rows:,}. The rest is taken for padding.")
