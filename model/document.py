"""A native `config.json` holds a `ModelConfig`, and around it the keys that transformers and other formats need."""

from collections.abc import Mapping
from typing import Any

from blockport.errors import CheckpointError, ConfigError
from blockport.model.config import ModelConfig
from blockport.model.config.base import InvalidConfigError
from blockport.model.config.stored import FORMAT_VERSION as FORMAT_VERSION
from blockport.model.config.stored import MODEL_TYPE as MODEL_TYPE
from blockport.model.config.stored import model_settings

CONFIG_FILE = "config.json"

# With these, transformers finds the model's classes in the file of code.
SHIM_FILE = "modeling_blockport.py"
SHIM = b"from blockport.transformers import *  # noqa: F403\n"
CLASSIFIER = "BlockportForSequenceClassification"
_CLASSES = {
    "architectures": ["BlockportForCausalLM"],
    "auto_map": {
        "AutoConfig": "modeling_blockport.BlockportConfig",
        "AutoModel": "modeling_blockport.BlockportModel",
        "AutoModelForCausalLM": "modeling_blockport.BlockportForCausalLM",
        "AutoModelForSequenceClassification": f"modeling_blockport.{CLASSIFIER}",
    },
}
HUGGINGFACE_SECTION = "huggingface"
"""This section of `carried` holds the settings of a Hugging Face config that are not part of the model."""
CLASSIFIER_SECTION = "classifier"
"""This section of `carried` holds the labels of a sequence classifier, whose one tensor is `CLASSIFIER_WEIGHT`."""
CLASSIFIER_WEIGHT = "score.weight"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
CONTEXT_KEY = "max_position_embeddings"
_AT_THE_TOP = {**{name: name for name in TOKEN_KEYS}, CONTEXT_KEY: "context_length"}
"""transformers and its users look for these carried settings at the top of a config."""


def model_keys(document: Mapping[str, Any], name: object) -> dict[str, Any]:
    """Check the version of a config, stored or written by a person, and return the keys that describe the model."""
    try:
        return model_settings(document)
    except InvalidConfigError as error:
        raise ConfigError(f"{name}: {error}.") from None


def parse_model(keys: Mapping[str, Any], name: object) -> ModelConfig:
    try:
        return ModelConfig.parse(keys).resolve()
    except InvalidConfigError as error:
        raise ConfigError(f"{name}: {error}. Correct the config, and try again.") from None


def parse_carried(document: Mapping[str, Any], name: object) -> dict[str, Any]:
    carried = document.get("carried") or {}
    if not isinstance(carried, dict) or not all(isinstance(section, dict) for section in carried.values()):
        raise CheckpointError(
            f"{name}: expected `carried` to hold a section for each format, found {carried!r:.80}. "
            "Restore that key from a copy of the file, or remove it."
        )
    if stated := {name: document[key] for key, name in _AT_THE_TOP.items() if document.get(key) is not None}:
        return {**carried, HUGGINGFACE_SECTION: {**carried.get(HUGGINGFACE_SECTION, {}), **stated}}
    return carried


def stored_document(config: ModelConfig, carried: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Return the content of `config.json`, with the keys that transformers needs."""
    hub = dict(carried.get(HUGGINGFACE_SECTION, {}))
    lifted = {key: hub.pop(name) for key, name in _AT_THE_TOP.items() if name in hub}
    header = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **_CLASSES, "dtype": dtype, **lifted}
    rest = {
        name: section
        for name, section in {**carried, HUGGINGFACE_SECTION: hub}.items()
        if section or name != HUGGINGFACE_SECTION
    }
    return {**header, **config.model_dump(), "carried": rest}
