"""A user can add what a checkpoint lacks: a tokenizer, a context length, and modelling files."""

from blockport.converters.containers.folder import side_files
from blockport.converters.core.checkpoint import Checkpoint, Dropped
from blockport.converters.core.option_names import option
from blockport.converters.core.options import StrPath
from blockport.converters.formats.hub_files import locate
from blockport.converters.formats.huggingface.carried import Carried
from blockport.converters.formats.huggingface.tokenizer import (
    VOCABULARIES,
    has_tokenizer,
    is_tokenizer_file,
    read_token_ids,
    read_vocabulary,
)
from blockport.converters.io.source import Source
from blockport.errors import UsageError


def supplement(
    checkpoint: Checkpoint,
    tokenizer: StrPath | Source | None,
    context_length: int | None,
    modeling_files: StrPath | None,
) -> Checkpoint:
    if tokenizer:
        folder = locate(tokenizer, lambda name: is_tokenizer_file(name) or name == "config.json")
        checkpoint = _with_tokenizer(checkpoint, folder)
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
    files = {name: path for name, path in side_files(folder, ())[0].items() if is_tokenizer_file(name)}
    if not has_tokenizer(files):
        raise UsageError(
            f"{folder}: expected a tokenizer ({', '.join(VOCABULARIES)}), found none. "
            f"Give {option('tokenizer')} a folder that holds one of these files."
        )
    documents = [config.file()] if (config := folder / "config.json").is_file() else []
    vocabulary = read_vocabulary(folder)
    size, rows = max(vocabulary.values(), default=-1) + 1, checkpoint.config.embeddings.vocab_size
    if size > rows:
        raise UsageError(
            f"{folder}: expected a tokenizer with a vocabulary of at most {rows:,} tokens, as the model has, "
            f"found {size:,}. Name the tokenizer that the model was trained with."
        )
    if size < rows:
        # Padding for parallelism adds a few hundred rows at most.
        say = checkpoint.log.note if rows - size < min(1024, rows / 4) else checkpoint.log.warn
        say(f"The tokenizer has {size:,} tokens and the model's vocabulary {rows:,}. The rest is taken for padding.")
    kept = {name: path for name, path in checkpoint.side_files.items() if not is_tokenizer_file(name)}
    dropped = [
        Dropped(name, "Replaced by the tokenizer that was named.") for name in checkpoint.side_files.keys() - kept
    ]
    carried = Carried.parse({**Carried.of(checkpoint).model_dump(), **read_token_ids(folder, vocabulary)}, folder)
    return carried.put_into(checkpoint).replace(
        documents=(*checkpoint.documents, *documents),
        side_files={**kept, **files},
        dropped=(*checkpoint.dropped, *sorted(dropped, key=lambda item: item.name)),
    )
