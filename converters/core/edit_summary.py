"""The report of an edit says in these terms what became of each block and tensor."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

_RECORD = ConfigDict(frozen=True, defer_build=True)


class EditedTensor(BaseModel):
    model_config = _RECORD

    name: str = Field(description="Its native name in the edited model.")
    fate: Literal["kept", "derived", "new"] = Field(
        description="A `kept` tensor has the source's values in the same role. A `derived` one is cut, padded, "
        "rearranged or put to another use. A `new` one owes nothing to the source."
    )
    sources: list[str] = Field(description="The source's tensors that went into it, by their native names.")


class EditedBlock(BaseModel):
    model_config = _RECORD

    source: int | None = Field(description="The number of the source's block that it descends from, if any.")
    untouched: bool = Field(description="Whether it has that block's settings and weights.")
    mixer: str | None
    source_mixer: str | None


class EditSummary(BaseModel):
    model_config = _RECORD

    blocks: list[EditedBlock] = Field(description="The edited model's blocks in order, then those of extra heads.")
    dropped_blocks: list[int]
    source_vocab_size: int
    vocab_size: int
    seed: int
    tensors: list[EditedTensor]
