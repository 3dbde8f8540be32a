"""This module knows a tokenizer's files, and reads the vocabulary and token ids that they state."""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from blockport.converters.formats.native import TOKEN_KEYS
from blockport.converters.io.documents import MAX_DOCUMENT_BYTES, read_document, read_optional, read_text
from blockport.converters.io.source import Source
from blockport.errors import CheckpointError

_CONFIG = "tokenizer_config.json"
_GENERATION = "generation_config.json"
_VOCABULARIES = (
    r"tokenizer(\.[\d.]+)?\.json",
    r"tekken\.json",
    r".*\.(model|tiktoken|spm)|tokenizer\.model\.\w+",
    r"vocab\.json",
    r"vocab\.txt|prophetnet\.tokenizer",
)
"""A folder's vocabulary is read from the file that matches the earliest of these patterns."""
_OTHER_FILES = re.compile(
    r".*(tokeniz|vocab).*\.(json|txt|py|bpe)|(special_tokens_map|added_tokens|generation_config|normalizer|emoji"
    r"|byte_maps|word_shape|word_pronunciation)\.json|(merges|dict)\.txt|bpe\.codes|chat_template\..*"
)
_BUILT_IN_SIZES = {"ByT5Tokenizer": 259, "CanineTokenizer": 0x110000, "DiaTokenizer": 256, "PerceiverTokenizer": 262}
"""These classes of transformers number bytes or characters, and so need no vocabulary file."""

EXPECTED = "such as tokenizer.json, tokenizer.model or vocab.json"


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    """These include the special tokens, but may lack those that have no text."""
    size: int | None
    """It is None if only the tokenizer's own code could tell."""


def is_tokenizer_file(name: str) -> bool:
    if "/" in name:
        return name.startswith("additional_chat_templates/")
    return bool(_OTHER_FILES.fullmatch(name) or _vocabulary_file([name]))


def _vocabulary_file(names: Collection[str]) -> str | None:
    top = sorted(
        (name for name in names if "/" not in name), key=lambda name: (not name.startswith("tokenizer."), len(name))
    )
    return next((name for pattern in _VOCABULARIES for name in top if re.fullmatch(pattern, name)), None)


def _settings(files: Mapping[str, Source]) -> dict[str, Any]:
    return read_optional(files[_CONFIG]) if _CONFIG in files else {}


def _own_code(settings: dict[str, Any]) -> list[str]:
    """Return the files that hold the classes which a tokenizer's config names as its own."""
    entry = settings.get("auto_map")
    classes = entry.get("AutoTokenizer") if isinstance(entry, dict) else entry
    return [
        f"{each.rpartition('.')[0]}.py"
        for each in (classes if isinstance(classes, list) else ())
        if isinstance(each, str)
    ]


def has_tokenizer(files: Mapping[str, Source]) -> bool:
    """A tokenizer has a vocabulary file, or is of a class that needs none, or brings its own code."""
    if _vocabulary_file(files):
        return True
    with suppress(CheckpointError):  # A config that cannot be read, and has no vocabulary beside it, is no tokenizer.
        settings = _settings(files)
        return str(settings.get("tokenizer_class")) in _BUILT_IN_SIZES or bool(_own_code(settings))
    return False


def tokenizer_files(files: Mapping[str, Source]) -> dict[str, Source]:
    """Choose the files that make up the tokenizer, with its code, chat templates and generation config."""
    code = []
    with suppress(CheckpointError):  # A damaged tokenizer can still be replaced.
        code = _own_code(_settings(files))
    return {name: file for name, file in files.items() if is_tokenizer_file(name) or name in code}


def states_its_class(files: Mapping[str, Source]) -> bool:
    """Tell whether transformers builds the same tokenizer from these files beside any model."""
    settings = _settings(files)
    return "tokenizer.json" in files or bool(settings.get("tokenizer_class") or _own_code(settings))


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


def read_vocabulary(files: Mapping[str, Source]) -> Vocabulary:
    """Read each token's id, without the libraries that would take seconds to import."""
    name, settings = _vocabulary_file(files), _settings(files)
    path = files[name or _CONFIG]
    try:
        if (size := _BUILT_IN_SIZES.get(str(settings.get("tokenizer_class")))) or not name:
            tokens: dict[str, int] = {}
        else:
            tokens, size = _read_tokens(path, name)
        tokens |= read_optional(files["added_tokens.json"]) if "added_tokens.json" in files else {}
        tokens |= {
            entry["content"]: int(index) for index, entry in (settings.get("added_tokens_decoder") or {}).items()
        }
        if size != 0 and all(type(index) is int for index in tokens.values()):
            return Vocabulary(tokens, size and max(size, max(tokens.values(), default=0) + 1))
    except (LookupError, TypeError, ValueError, AttributeError):
        if _own_code(settings):  # That code may keep any format under these names.
            return Vocabulary({}, None)
    raise CheckpointError(
        f"{path}: expected a vocabulary of tokens and their ids, found something else. "
        "Copy or download the tokenizer again."
    )


def _read_tokens(path: Source, name: str) -> tuple[dict[str, int], int]:
    """Return the ids that a vocabulary file states, and the number of tokens."""
    if name == "tekken.json":
        document = read_document(path)
        special = {entry["token_str"]: entry["rank"] for entry in document.get("special_tokens") or ()}
        return special or {"<unk>": 0, "<s>": 1, "</s>": 2}, int(document["config"]["default_vocab_size"])
    if name == "vocab.json":
        tokens = read_document(path)
    elif name.endswith(".json"):
        document = read_document(path)
        tokens = document["model"]["vocab"]
        tokens = tokens if isinstance(tokens, dict) else {entry[0]: index for index, entry in enumerate(tokens)}
        tokens |= {entry["content"]: entry["id"] for entry in document.get("added_tokens") or ()}
    elif name.endswith((".txt", ".tokenizer")):
        tokens = {line.removesuffix("\n"): index for index, line in enumerate(io.StringIO(read_text(path)))}
    elif (data := path.file().read(0, MAX_DOCUMENT_BYTES)).startswith(b"\n"):
        tokens = {piece.decode(): index for index, piece in enumerate(_sentence_pieces(data))}
    else:  # tiktoken has a line for each token, with its bytes in base 64 and its id.
        return {}, max(int(rank) for _, rank in map(bytes.split, filter(None, data.splitlines()))) + 1
    return dict(tokens), max(tokens.values(), default=-1) + 1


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
