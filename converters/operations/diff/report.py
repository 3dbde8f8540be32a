"""Python, the command line and REST all return this report of a `diff`."""

from typing import Literal

from pydantic import Field, JsonValue, computed_field

from blockport.converters.core.report import Measure, Origin, Record, Stack

SettingKind = Literal["changed", "folded", "storage", "training"]
TensorKind = Literal["changed", "rounded", "shape", "only_first", "only_second", "folded", "retyped", "inert"]
SAME_VALUES: tuple[TensorKind, ...] = ("folded", "retyped", "inert")
"""A tensor of these kinds is stored in another way, but gives the model the same numbers."""


class SettingDifference(Record):
    setting: str = Field(
        description="Its path in the native config, or within each of `blocks`. Those are the vision encoder's if the "
        "path begins with `vision_encoder`."
    )
    blocks: list[int] = Field(default=[], description="The blocks in which it has these two values.")
    first: JsonValue
    second: JsonValue
    kind: SettingKind = Field(
        description="Only `changed` makes another model. The weights make up for a `folded` setting, `storage` says "
        "how they are arranged, and `training` has no effect on the logits."
    )


class TensorDifference(Record):
    """A field that is a pair has one entry for each checkpoint, which is null where that lacks the tensor."""

    name: str = Field(description="Its native name. That of an Adam moment ends in `/exp_avgs` or `/exp_avgs_sq`.")
    second_name: str | None = Field(default=None, description="Its name in the second checkpoint, if that is another.")
    block: int | None
    kind: TensorKind = Field(
        description="`rounded` values are the other side's in a narrower type. Three kinds leave the model the same: "
        "`folded` has absorbed a setting, `retyped` holds equal values in another type, and `inert` is a bias of "
        "zeros, or belongs to a sublayer that adds zero."
    )
    shapes: tuple[list[int] | None, list[int] | None]
    dtypes: tuple[str | None, str | None]
    values: int = Field(default=0, description="How many were compared: all, none, or those of the common tokens.")
    changed: int = Field(default=0, description="How many of those differ, once a folded setting is allowed for.")
    max_error: Measure = Field(default=None, description="The largest absolute difference.")
    relative_error: Measure = Field(default=None, description="The difference's norm, over the larger tensor norm.")


class BlockDifference(Record):
    """This sums up the weights of one block in which some differ. Adam's moments are left out."""

    block: int | None = Field(description="Counted from 0 in the first checkpoint. Null for the embeddings or a head.")
    stack: Stack = "decoder"
    name: str
    tensors: int
    differing: int
    max_error: Measure = Field(description="Null if nothing could be compared, or a difference is not finite.")
    relative_error: Measure = Field(description="As for a tensor, over all values of the block that were compared.")


class DiffReport(Record):
    report_version: int = 1
    first: Origin
    second: Origin
    settings: list[SettingDifference]
    tensors: list[TensorDifference]
    tensor_counts: dict[TensorKind, int] = Field(description="How many of `tensors` there are of each kind.")
    blocks: list[BlockDifference]
    compared: int = Field(description="The number of tensors that both checkpoints have.")
    notes: list[str]
    warnings: list[str]

    @computed_field(description="Whether the two are different models, and not one model stored in two ways.")  # type: ignore[prop-decorator]
    @property
    def differs(self) -> bool:
        return any(each.kind == "changed" for each in self.settings) or any(
            kind not in SAME_VALUES for kind in self.tensor_counts
        )

    @property
    def verdict(self) -> str:
        """This sentence sums up the report."""
        settings = sum(each.kind == "changed" for each in self.settings)
        kinds = {kind: count for kind, count in self.tensor_counts.items() if kind not in SAME_VALUES}
        tensors = sum(kinds.values())
        if not self.differs:
            how = ", stored in different ways" if self.settings or self.tensor_counts else ""
            return f"The two are the same model{how}. {_count(self.compared, 'tensor')} were compared."
        if not settings and set(kinds) == {"rounded"}:
            return f"The two differ only by rounding, in {tensors} of {_count(self.compared, 'tensor')}."
        return f"The two differ in {_count(settings, 'setting')} and {_count(tensors, 'tensor')}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
