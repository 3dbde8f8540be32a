"""This module loads a model together with its tokenizer, and generates text with them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from blockport.converters.containers.folder import is_weight_file
from blockport.converters.core.option_names import option
from blockport.converters.core.options import ReadOptions, StorageType
from blockport.converters.formats.hub_files import locate
from blockport.converters.formats.huggingface.carried import Carried
from blockport.converters.formats.huggingface.tokenizer import EXPECTED, has_tokenizer, is_tokenizer_file
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.documents import read_optional
from blockport.converters.io.source import Source
from blockport.converters.runtime.weights import load_model
from blockport.errors import CheckpointError, MissingDependencyError, UsageError
from blockport.model.config.section import known
from blockport.model.language_model import LanguageModel


def holds_tokenizer(folder: Source) -> bool:
    return has_tokenizer({name: folder / name for name in folder.names() if (folder / name).is_file()})


def _names_tokenizer_class(folder: Source) -> bool:
    return bool(read_optional(folder / "tokenizer_config.json").get("tokenizer_class"))


def load_tokenizer(folder: Source) -> Any:
    """Load the folder's tokenizer, without running any code that the folder holds."""
    if not holds_tokenizer(folder):
        raise UsageError(f"{folder} has no tokenizer ({EXPECTED}). Name a folder with {option('tokenizer')}.")
    try:
        from transformers import CONFIG_MAPPING, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast
    except ImportError:
        raise MissingDependencyError("Tokenizers need transformers: run `pip install '.[torch]'` in a clone.") from None
    logging.getLogger("transformers").setLevel(logging.ERROR)
    with folder.local_copy(lambda name: not is_weight_file(name)) as copy:
        try:
            if (folder / "tokenizer.json").is_file() and not _names_tokenizer_class(folder):
                # transformers 4 does not fall back to this class by itself.
                return PreTrainedTokenizerFast.from_pretrained(copy.path, local_files_only=True)
            # transformers may not know the model's type, so it gets a config that says only what picks the class.
            stated = read_optional(folder / "config.json")
            by_type = not _names_tokenizer_class(folder) and stated.get("model_type") in CONFIG_MAPPING
            config: Any = CONFIG_MAPPING[stated["model_type"]]() if by_type else PretrainedConfig()
            config.tokenizer_class = stated.get("tokenizer_class")
            return AutoTokenizer.from_pretrained(
                copy.path, config=config, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
            raise CheckpointError(
                f"{folder}: its tokenizer cannot be loaded: {' '.join(copy.quote(error).split()).rstrip('.'):.300}. "
                f"Copy its files again, or name another folder with {option('tokenizer')}."
            ) from None


class _Options(ReadOptions):
    dtype: StorageType | None = None


@dataclass(frozen=True)
class TextModel:
    model: LanguageModel
    tokenizer: Any
    stop_tokens: frozenset[int]

    @classmethod
    def open(
        cls, source: str, *, tokenizer: str | None, adapter: str | None, device: str, dtype: str, reading: ReadOptions
    ) -> Self:
        options = _Options.parse(dtype=dtype, **dict(reading))
        checkpoint = read_checkpoint(source, options, adapter=adapter)
        folder = locate(tokenizer, is_tokenizer_file) if tokenizer else known(checkpoint.folder)
        loaded = load_tokenizer(folder)
        stated = read_optional(folder / "generation_config.json").get("eos_token_id")
        stated = Carried.of(checkpoint).eos_token_id if stated is None and not tokenizer else stated
        stops = [*(stated if isinstance(stated, list) else [stated]), loaded.eos_token_id]
        model = load_model(checkpoint, device, getattr(torch, options.dtype or "float32"), None)
        return cls(model, loaded, frozenset(token for token in stops if type(token) is int))

    def stream(self, prompt: str, *, chat: bool = False, **sampling: Any) -> Iterator[str]:
        """Stream the new text in pieces. Bad arguments are refused at once, before the first piece is asked for."""
        if chat:
            if not self.tokenizer.chat_template:
                raise UsageError(
                    f"The tokenizer has no chat template. Leave out --chat, or name another with {option('tokenizer')}."
                )
            turn = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        tokens: list[int] = self.tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
        return self._pieces(tokens, self.model.stream([tokens], stop_tokens=self.stop_tokens, **sampling))

    def _pieces(self, tokens: list[int], steps: Iterator[list[int | None]]) -> Iterator[str]:
        """Decode the whole text at each step, since a token depends on its neighbours and may end mid-character."""

        def decode() -> str:
            return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

        tokens, shown = list(tokens), len(decode())
        for (token,) in steps:
            if token is not None:
                tokens.append(token)
                if not (text := decode()).endswith("\N{REPLACEMENT CHARACTER}"):
                    yield text[shown:]
                    shown = len(text)
        yield decode()[shown:]
