import json
from typing import Any

from transformers import PretrainedConfig

from blockport.model import document
from blockport.model.config import ModelConfig
from blockport.model.document import CLASSIFIER, CLASSIFIER_SECTION, CONFIG_FILE, CONTEXT_KEY, TOKEN_KEYS

_NATIVE_KEYS = (*ModelConfig.model_fields, "format_version")


class BlockportConfig(PretrainedConfig):  # type: ignore[no-untyped-call]
    """This config takes the keys of a native `config.json`. `resolved` is its `ModelConfig`."""

    model_type = document.MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **settings: Any) -> None:
        stated = {name: settings.pop(name) for name in _NATIVE_KEYS if name in settings}
        if not stated:
            # Version 4 builds a config without arguments to learn its defaults, and takes this error for "none".
            raise ValueError("A BlockportConfig needs the keys of a native config.")
        config = document.parse_model(document.model_keys(stated, CONFIG_FILE), CONFIG_FILE)
        self.settings = config.model_dump()
        self.carried = document.parse_carried({"carried": settings.pop("carried", None)}, CONFIG_FILE)
        self.hidden_size, self.vocab_size = config.hidden_size, config.embeddings.vocab_size
        self.num_hidden_layers = len(config.layout)
        if config.embeddings.position_embeddings.enabled:
            settings.setdefault(CONTEXT_KEY, config.embeddings.num_position_embeddings)
        labels = {} if "num_labels" in settings else self.carried.get(CLASSIFIER_SECTION, {})
        defaults = {**dict.fromkeys(TOKEN_KEYS), "use_cache": True, **labels}
        super().__init__(**{**defaults, **settings, "tie_word_embeddings": config.tied_embedding_weight})

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """The model's `save_pretrained` writes the code, so transformers has none to copy."""

    @property
    def resolved(self) -> ModelConfig:
        """transformers changes `vocab_size` when it resizes the embeddings, and PEFT may untie them."""
        embeddings = {**self.settings["embeddings"], "vocab_size": self.vocab_size}
        tied = self.tie_word_embeddings
        return ModelConfig.parse({**self.settings, "embeddings": embeddings, "tied_embedding_weight": tied})

    def _all_carried(self) -> dict[str, Any]:
        """Return the settings that travel with the checkpoint, with the current token ids and context length."""
        stated = {name: getattr(self, name, None) for name in (*TOKEN_KEYS, CONTEXT_KEY)}
        return document.parse_carried({"carried": self.carried, **stated}, CONFIG_FILE)

    def to_json_string(self, *_: Any, **__: Any) -> str:
        """Write the native `config.json`, so that the output of `save_pretrained` stays a native checkpoint."""
        dtype = str(self.dtype or "float32").removeprefix("torch.")
        stored = document.stored_document(self.resolved, self._all_carried(), dtype)
        if self.architectures == [CLASSIFIER]:
            stored["architectures"] = self.architectures
            labels = {name: getattr(self, name) for name in ("id2label", "label2id", "problem_type")}
            stored["carried"][CLASSIFIER_SECTION] = labels
        return json.dumps(stored, indent=2) + "\n"
