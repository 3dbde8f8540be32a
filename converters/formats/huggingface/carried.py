"""A Hugging Face config has settings that the model does not use. This module carries them through other formats."""

import json
import math
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.formats.native import HUGGINGFACE_SECTION, TOKEN_KEYS
from blockport.errors import CheckpointError

CARRIED_KEY = HUGGINGFACE_SECTION


class Carried(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    model_type: str | None = None
    """This is the type that the model had before, which `hf` tries first."""
    wrapper: str | None = None
    """This is the vision-language type that it lay in, if any."""
    spelling: str | None = None
    """This is the label of the tensor names that it had, if they are not the type's usual ones."""
    context_length: Annotated[int, Field(gt=0)] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    """These are the keys that its type does not use."""
    idle: dict[str, Any] = Field(default_factory=dict)
    """These keys, by dotted path, mean something to its type, but may decide nothing in this model."""
    layout: list[str] | None = None
    """The model had these blocks when `idle` got a list of layers that its type ignores."""
    aliases: list[str] = Field(default_factory=list)
    """The source had these other names for its type's keys."""

    @classmethod
    def parse(cls, data: object, where: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fault = error.errors()[0]
            name = fault["loc"][0] if fault["loc"] else CARRIED_KEY
            raise CheckpointError(
                f"{where}: {name}: {fault['msg'].lower()}, found {fault['input']!r:.80}. "
                "Correct that setting, or remove it."
            ) from None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls.parse(checkpoint.carried.get(CARRIED_KEY, {}), checkpoint.log.name)

    def put_into(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.replace(carried={**checkpoint.carried, CARRIED_KEY: self.model_dump(exclude_defaults=True)})

    @property
    def token_ids(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TOKEN_KEYS}


def tagged(value: Any) -> Any:
    """Spell infinity and NaN, which strict JSON lacks, in the way that transformers 5 reads as numbers again."""
    if isinstance(value, dict):
        return {name: tagged(child) for name, child in value.items()}
    if isinstance(value, list):
        return [tagged(child) for child in value]
    return {"__float__": json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value
