"""This module knows a tokenizer's files, and reads the vocabulary and token ids that they state."""

import io
from collections.abc import Collection, Iterator
from typing import Any

from blockport.converters.formats.native import TOKEN_KEYS
from blockport.converters.io.documents import MAX_DOCUMENT_BYTES, read_document, read_optional, read_text
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_GENERATION = "generation_config.json"


def has_tokenizer(names: Collection[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def is_tokenizer_file(name: str) -> bool:
    templates = ("chat_template.", "additional_chat_templates/")
    return name in (*VOCABULARIES, *_COMPANIONS, _GENERATION) or name.startswith(templates)


def read_token_ids(folder: Source, vocabulary: dict[str, int]) -> dict[str, Any]:
    ids: dict[str, Any] = dict.fromkeys(TOKEN_KEYS)
    words = read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")
    stated = read_optional(folder / _GENERATION) | read_optional(folder / "config.json")
    for name in TOKEN_KEYS:
        word = words.get(name.removesuffix("_id"))
        word = word.get("content") if isinstance(word, dict) else word
        ids[name] = vocabulary.get(word) if isinstance(word, str) else None
        if stated.get(name) is not None:
            ids[name] = stated[name]
    return ids


def read_vocabulary(folder: Source) -> dict[str, int]:
    """Read each token's id, without the libraries that would take seconds to import."""
    path = next(folder / name for name in VOCABULARIES if (folder / name).is_file())
    try:
        if path.name == "tokenizer.json":
            document = read_document(path)
            tokens = document["model"]["vocab"]
            tokens = tokens if isinstance(tokens, dict) else {entry[0]: index for index, entry in enumerate(tokens)}
            tokens |= {entry["content"]: entry["id"] for entry in document.get("added_tokens") or ()}
        elif path.name == "vocab.json":
            tokens = read_document(path)
        elif path.name == "vocab.txt":
            lines = [line.removesuffix("\n") for line in io.StringIO(read_text(path))]
            tokens = {word: index for index, word in enumerate(lines)}
        else:
            data = path.file().read(0, MAX_DOCUMENT_BYTES)
            tokens = {piece.decode(): index for index, piece in enumerate(_sentence_pieces(data))}
        tokens |= read_optional(folder / "added_tokens.json")
        added = read_optional(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
        tokens |= {entry["content"]: int(index) for index, entry in added.items()}
        if tokens and all(type(index) is int for index in tokens.values()):
            return dict(tokens)
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise CheckpointError(
        f"{path}: expected a vocabulary of tokens and their ids, found something else. "
        "Copy or download the tokenizer again."
    )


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
