"""A stored `config.json` holds a model's config among keys that are about the file, or are there for transformers."""

from collections.abc import Mapping
from typing import Any

from blockport.model.config.base import InvalidConfigError

MODEL_TYPE = "blockport"
FORMAT_VERSION = 1

_ENVELOPE = ("model_type", "format_version", "carried", "$schema")
_FOR_TRANSFORMERS = (
    "architectures",
    "auto_map",
    "dtype",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_position_embeddings",
)


def model_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that describe the model. A version that this release does not know is refused."""
    version = document.get("format_version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        problem = (
            f"expected format_version {FORMAT_VERSION}, found {version!r:.40}. "
            "If a newer blockport wrote this, upgrade to read it"
        )
        raise InvalidConfigError([((), problem)])
    envelope = (*_ENVELOPE, *(_FOR_TRANSFORMERS if "model_type" in document else ()))
    return {key: value for key, value in document.items() if key not in envelope}
