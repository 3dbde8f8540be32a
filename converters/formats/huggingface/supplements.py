"""What a user adds to a checkpoint that lacks it: a tokenizer, a context length, and modelling files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from blockport.converters.checkpoint import Checkpoint, Dropped
from blockport.converters.documents import MAX_DOCUMENT_BYTES, read_document
from blockport.converters.formats.folder import side_files
from blockport.converters.formats.huggingface.carried import TOKEN_KEYS, Carried
from blockport.converters.hub import locate
from blockport.converters.tensors.source import SourceFile, unreadable
from blockport.errors import CheckpointError, UsageError

Source = str | os.PathLike[str]

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_GENERATION = "generation_config.json"


def has_tokenizer(names: Collection[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def is_tokenizer_file(name: str) -> bool:
    templates = ("chat_template.", "additional_chat_templates/")
    return name in (*VOCABULARIES, *_COMPANIONS, _GENERATION) or name.startswith(templates)


def supplement(
    checkpoint: Checkpoint, tokenizer: Source | None, context_length: int | None, modeling_files: Source | None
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
            f"{embeddings.num_position_embeddings:,}, so it cannot be {length:,}."
        )
    carried = Carried.of(checkpoint)
    if carried.context_length not in (None, length):
        checkpoint.ledger.note(f"The context length is {length:,} as asked, in place of {carried.context_length:,}.")
    return carried.model_copy(update={"context_length": length}).put_into(checkpoint)


def _with_modeling_files(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """They are copied as plain files, and never run."""
    files = {name: path for name, path in side_files(folder, ())[0].items() if name.endswith(".py") and "/" not in name}
    if not any(name.startswith("modeling_") for name in files):
        raise UsageError(f"{folder}: expected a folder with a modeling_*.py file, found none.")
    files.pop("__init__.py", None)
    return checkpoint.replace(side_files={**checkpoint.side_files, **files})


def _with_tokenizer(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """It replaces the checkpoint's own, with its chat template, generation config and token ids."""
    files = {name: path for name, path in side_files(folder, ())[0].items() if is_tokenizer_file(name)}
    if not has_tokenizer(files):
        raise UsageError(f"{folder}: expected a tokenizer ({', '.join(VOCABULARIES)}), found none.")
    vocabulary = _vocabulary(files)
    size, rows = max(vocabulary.values(), default=-1) + 1, checkpoint.config.embeddings.vocab_size
    if size > rows:
        raise UsageError(
            f"{folder}: expected a tokenizer with a vocabulary of at most {rows:,} tokens, as the model has, "
            f"found {size:,}."
        )
    if size < rows:
        # Padding for parallelism adds a few hundred rows at most.
        say = checkpoint.ledger.note if rows - size < min(1024, rows / 4) else checkpoint.ledger.warn
        say(f"The tokenizer has {size:,} tokens and the model's vocabulary {rows:,}. The rest is taken for padding.")
    kept = {name: path for name, path in checkpoint.side_files.items() if not is_tokenizer_file(name)}
    dropped = [
        Dropped(name, "Replaced by the tokenizer that was named.") for name in checkpoint.side_files.keys() - kept
    ]
    carried = Carried.parse({**Carried.of(checkpoint).model_dump(), **_token_ids(folder, vocabulary)}, folder)
    return carried.put_into(checkpoint).replace(
        side_files={**kept, **files}, dropped=(*checkpoint.dropped, *sorted(dropped, key=lambda item: item.name))
    )


def _optional(path: Path) -> dict[str, Any]:
    return read_document(path) if path.is_file() else {}


def _token_ids(folder: Path, vocabulary: dict[str, int]) -> dict[str, Any]:
    ids: dict[str, Any] = dict.fromkeys(TOKEN_KEYS)
    words = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
    stated = _optional(folder / _GENERATION) | _optional(folder / "config.json")
    for name in TOKEN_KEYS:
        word = words.get(name.removesuffix("_id"))
        word = word.get("content") if isinstance(word, dict) else word
        ids[name] = vocabulary.get(word) if isinstance(word, str) else None
        if stated.get(name) is not None:
            ids[name] = stated[name]
    return ids


def _vocabulary(files: dict[str, Path]) -> dict[str, int]:
    """Each token's id, read without the libraries that would take seconds to import."""
    path = next(files[name] for name in VOCABULARIES if name in files)
    try:
        if path.name == "tokenizer.json":
            document = read_document(path)
            tokens = document["model"]["vocab"]
            tokens = tokens if isinstance(tokens, dict) else {entry[0]: index for index, entry in enumerate(tokens)}
            tokens |= {entry["content"]: entry["id"] for entry in document.get("added_tokens") or ()}
        elif path.name == "vocab.json":
            tokens = read_document(path)
        else:
            with SourceFile.at(path).open() as stream:
                data = stream.read(MAX_DOCUMENT_BYTES)
            words = data.splitlines() if path.name == "vocab.txt" else _sentence_pieces(data)
            tokens = {word.decode(errors="backslashreplace"): index for index, word in enumerate(words)}
        tokens |= _optional(path.with_name("added_tokens.json"))
        added = _optional(path.with_name("tokenizer_config.json")).get("added_tokens_decoder") or {}
        tokens |= {entry["content"]: int(index) for index, entry in added.items()}
        if tokens and all(type(index) is int for index in tokens.values()):
            return dict(tokens)
    except OSError as error:
        raise unreadable(path, error) from None
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise CheckpointError(f"{path}: expected a vocabulary of tokens and their ids, found something else.")


def _sentence_pieces(data: bytes) -> Iterator[bytes]:
    """A SentencePiece model is a protocol buffer. Field 1 repeats, once for each piece, and its field 1 is the text."""

    def first_field(message: bytes, at: int) -> tuple[int, bytes, int]:
        tag, length, shift = message[at], 0, 0
        if tag & 7 != 2:
            raise ValueError(tag)
        while True:
            at += 1
            length |= (message[at] & 127) << shift
            shift += 7
            if message[at] < 128 or shift > 28:
                return tag >> 3, message[at + 1 : at + 1 + length], at + 1 + length

    position = 0
    while position < len(data):
        number, piece, position = first_field(data, position)
        if number == 1:
            yield first_field(piece, 0)[1]
