"""Python, the command line and REST all return these reports."""

import math
from collections import Counter
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, computed_field

from blockport.converters.core.edit_summary import EditSummary
from blockport.converters.core.evidence import (
    DETAIL_DESCRIPTION,
    EVIDENCE_DESCRIPTION,
    Agreement,
    Evidence,
    Side,
    explain_checkpoint,
    explain_conversion,
)

REPORT_FILE = "blockport_report.json"
"""A conversion stores its report under this name in its output folder."""

PathText = Annotated[str, BeforeValidator(lambda path: str(path).encode(errors="backslashreplace").decode())]
"""A file name may hold bytes that are not text, and JSON may not."""

Measure = Annotated[
    float | None, AfterValidator(lambda value: value if value is not None and math.isfinite(value) else None)
]
"""A measure is null where the value was NaN or infinite, which JSON cannot hold."""

CheckName = Literal["tensors", "logits", "independent", "kernels", "optimizer", "edit"]
_RUNS_IN = "Where the output runs, and what its users must install."


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Origin(Record):
    """This says where a checkpoint came from."""

    path: PathText
    format: str = Field(description="The format as its reader names it, such as `blockport` or `huggingface`.")
    era: str = Field(description="The generation of that format, as told by its keys and tensors.")


class ConfigChange(Record):
    """This follows one setting from source to target. An added one has no `source`, and a dropped one no `target`."""

    source: str | None = None
    old: JsonValue = None
    target: str | None = None
    new: JsonValue = None
    reason: str


class TensorMove(Record):
    """This names one tensor of the output and what it is made from."""

    target: str
    sources: list[str]
    operations: list[str] = Field(description="Empty for a plain copy.")
    dtype: str
    shape: list[int]


class DroppedItem(Record):
    name: str
    reason: str


Stack = Literal["decoder", "vision_encoder"]


class BlockResult(Record):
    """Both sides ran this block on the same input. The figures are those of its sublayer nearest to failing."""

    block: int = Field(description="Counted from 0 through the decoder, and on through the extra heads' blocks.")
    name: str
    sublayer: str
    passed: bool
    max_error: Measure = Field(description="The largest absolute difference.")
    relative_error: Measure = Field(description="The largest difference, as a share of its token's largest value.")
    tolerance: Measure = Field(description="For `relative_error`, from the rounding noise measured in this block.")
    identical: bool = Field(default=False, description="Whether its settings and bits are the same, so it was not run.")
    stack: Stack = Field(default="decoder", description="A vision encoder's blocks are counted by themselves.")

    @property
    def label(self) -> str:
        return str(self.block) if self.stack == "decoder" else f"vision {self.block}"


class Drift(Record):
    """This measures how far a cast moved the logits. The check's own figures leave the cast out."""

    dtypes: list[str] = Field(description="The types that weights were rounded to.")
    max_error: Measure
    kl_divergence: Measure
    top1_agreement: Measure


class BackendResult(Record):
    """This compares one kernel back end in one type with `reference`. The figures are those of its worst block."""

    backend: str
    dtype: str
    passed: bool
    relative_error: Measure
    tolerance: Measure
    seconds: float = Field(description="In all blocks, without loading their weights.")
    tokens_per_second: float


class Witness(Record):
    """This names one piece of outside code that the `independent` check compared with, and says how that ended."""

    kind: Literal["reference", "judge", "transformers"] = Field(
        description="A `reference` file, the code in a `judge`'s interpreter, or the transformers beside blockport."
    )
    code: str | None = Field(description="Such as `Fast-LLM`. It is null if a recording or a judge did not say.")
    version: str | None = None
    side: Literal["source", "output"] = Field(
        description="The checkpoint that it ran. The source proves blockport's reading, and the output its writing."
    )
    status: Literal["passed", "failed", "skipped"]
    device: str | None = None
    dtype: str | None = None

    @property
    def label(self) -> str:
        unnamed = "the recording" if self.kind == "reference" else "the judge"
        return " ".join(filter(None, [self.code, self.version])) if self.code else unnamed


class Checksums(Record):
    """This lists the sha256 of the files that a report is about, by their paths in each checkpoint's folder."""

    source: dict[PathText, str]
    output: dict[PathText, str] = Field(default={}, description="A conversion's output, or the other checkpoint.")
    reference: str | None = Field(default=None, description="The sha256 of the recorded logits.")


class Check(Record):
    status: Literal["passed", "failed", "skipped"]
    detail: str = Field(description="What was compared, what went wrong, or why nothing ran.")
    identical: bool = Field(default=False, description="Whether it passed on equal settings and bits, without a run.")
    side: Literal["source", "other"] | None = Field(
        default=None, description="The checkpoint that the status is about, where it is about only one."
    )
    max_error: Measure = Field(default=None, description="The largest absolute difference of a logit.")
    tolerance: Measure = Field(default=None, description="For `max_error`, from measured rounding noise.")
    stack: Stack | None = Field(default=None, description="The stack that `first_block` and `sublayer` belong to.")
    first_block: int | None = Field(default=None, description="The first block at fault, counted from 0.")
    sublayer: str | None = Field(default=None, description="Where the fault is: `embeddings`, `mixer`, `mlp`, `head`.")
    tensors: list[str] = Field(default=[], description="The tensors that differ there, by their native names.")
    settings: list[str] = Field(default=[], description="The settings that differ there, with both values.")
    blocks: list[BlockResult] = []
    kl_divergence: Measure = Field(default=None, description="Of the predicted tokens, the mean in nats.")
    top1_agreement: Measure = Field(default=None, description="The share of positions with the same likeliest token.")
    drift: Drift | None = None
    backends: list[BackendResult] = []
    inputs: str | None = Field(default=None, description="What the models were run on.")
    not_exercised: list[str] = Field(default=[], description="Where a fault could not have shown.")
    fallbacks: list[str] = Field(default=[], description="Kernels that passed a call to a slower back end, and why.")
    witnesses: list[Witness] = Field(default=[], description="The outside code behind an `independent` check.")


class Environment(Record):
    """This says what ran the checks. The device and the type are absent if no model was run."""

    device: str | None = None
    dtype: str | None = None
    versions: dict[str, str]


class CheckedReport(Record):
    report_version: int = 1
    source: Origin
    notes: list[str]
    warnings: list[str]
    checks: dict[CheckName, Check]
    environment: Environment
    checksums: Checksums | None = Field(default=None, description="It is null if the files were not hashed.")
    reference: PathText | None = Field(default=None, description="The recording that the source was compared with.")
    judge: PathText | None = Field(default=None, description="The interpreter that was to run the last checkpoint.")
    adapter: PathText | None = Field(default=None, description="The PEFT adapter that was merged into the source.")

    @property
    def needs_outside_code(self) -> bool:
        return self.reference is not None or self.judge is not None

    @property
    def failed(self) -> bool:
        return any(check.status == "failed" for check in self.checks.values())

    @computed_field(  # type: ignore[prop-decorator]
        description="Whether the logits agree with all that they were to be compared with, and no check failed. "
        "Kernels do not count, nor does a checkpoint's agreement with itself."
    )
    @property
    def verified(self) -> bool:
        return self._logits_agree() and not self.failed

    @computed_field(description=EVIDENCE_DESCRIPTION)  # type: ignore[prop-decorator]
    @property
    def evidence(self) -> Evidence:
        if not self.verified:
            return "failed" if self.failed else "unverified"
        return "independent" if self._passed("independent") or self.agreeing else "consistent"

    @computed_field(description=DETAIL_DESCRIPTION)  # type: ignore[prop-decorator]
    @property
    def evidence_detail(self) -> str:
        return self._explain_evidence()

    def _explain_evidence(self) -> str:
        agreed: Agreement = {
            side: [each.label for each in self.agreeing if each.side == side] for side in get_args(Side)
        }
        return (explain_conversion if self.compares_two else explain_checkpoint)(self.evidence, agreed)

    @property
    def agreeing(self) -> list[Witness]:
        return [each for check in self.checks.values() for each in check.witnesses if each.status == "passed"]

    @property
    def compares_two(self) -> bool:
        return True

    def _logits_agree(self) -> bool:
        return self._passed("logits")

    def _passed(self, name: CheckName) -> bool:
        return name in self.checks and self.checks[name].status == "passed"


class ParityReport(CheckedReport):
    other: Origin | None = None
    same_folder: bool = Field(default=False, description="Whether `other` is the source's own folder, by any path.")

    @property
    def against_itself(self) -> bool:
        return self.same_folder or self.other == self.source

    @property
    def compares_two(self) -> bool:
        return self.other is not None and not self.against_itself

    @property
    def unfinished(self) -> list[CheckName]:
        """List the checks that were asked for but skipped. A run with such a check has not succeeded."""
        alone = self.other is None and "kernels" not in self.checks
        asked = {"logits": self.other is not None, "independent": self.needs_outside_code or alone, "kernels": True}
        return [name for name, check in self.checks.items() if asked.get(name) and check.status == "skipped"]

    def _logits_agree(self) -> bool:
        if not self.compares_two:
            return self._passed("independent")
        return self._passed("logits") and "independent" not in self.unfinished


class ConversionReport(CheckedReport):
    destination: PathText
    target: str
    runs_in: str | None = Field(default=None, description=_RUNS_IN)
    dry_run: bool
    options: dict[str, JsonValue] | None = Field(default=None, description="As a request to a server names them.")
    config_changes: list[ConfigChange]
    tensor_moves: list[TensorMove]
    dropped: list[DroppedItem] = Field(description="Source tensors and files that the output does not hold.")
    side_files: list[str]
    files: dict[str, int] = Field(description="The size of each output file in bytes.")
    replaced: list[PathText] = Field(
        default=[], description="The files that the destination held before, all of which `overwrite` removes."
    )
    seconds: float
    fingerprint: str | None = Field(default=None, description="Of the source's files and the options, in a batch.")
    edit: EditSummary | None = Field(default=None, description="What an edit changed. It is null for a conversion.")

    @property
    def unfinished(self) -> list[CheckName]:
        """List the skipped checks of a conversion with a reference or a judge. Such an output is not published."""
        asked = self.needs_outside_code and not self.dry_run
        return [name for name, check in self.checks.items() if asked and check.status == "skipped"]

    def _logits_agree(self) -> bool:
        return self.edit is None and self._passed("logits") and not self.unfinished

    def _explain_evidence(self) -> str:
        if self.edit is None or self.failed:
            return super()._explain_evidence()
        return "An edit makes another model, so it is never verified against its source."


class RecordingReport(Record):
    """This says which code made a reference file. The file's own metadata holds the last four fields."""

    source: Origin
    output: PathText
    inputs: str = Field(description="What the model was run on.")
    code: str = Field(description="`Fast-LLM` or `transformers`.")
    version: str
    device: str
    dtype: str


class MigrationReport(Record):
    source: Origin = Field(description="Its `format` is the kind of document, such as `training` or `metadata`.")
    target: str
    partial: bool = Field(description="Whether the config takes its architecture from a pretrained model.")
    text: str = Field(description="The migrated file.")
    config: dict[str, JsonValue] = Field(description="The same, as data.")
    changes: list[ConfigChange] = []
    obsolete_keys: dict[str, str] = Field(default={}, description="The keys left to do by hand, each with advice.")
    notes: list[str] = []
    warnings: list[str] = []
    gpus: int | None = Field(default=None, description="The number of GPUs for which the batch was laid out.")
    tokens_per_step: int | None = Field(default=None, description="On that many GPUs, before and after.")


BatchStatus = Literal["converted", "unchanged", "ready", "unfinished", "unreadable", "failed"]
ConfigStatus = Literal["migrated", "unchanged", "ready", "kept", "missing", "failed"]


class BatchItem(Record):
    path: PathText = Field(description="Relative to the root.")
    status: BatchStatus = Field(description="`ready` is a dry run's word for what would be converted.")
    destination: PathText | None = None
    target: str | None = Field(default=None, description="The first of the batch's targets that fits, or its first.")
    fits: list[str] | None = Field(default=None, description="All targets that can hold it, if it could be read.")
    format: str | None = None
    era: str | None = None
    size: int | None = Field(default=None, description="Of the source's files, in bytes.")
    verified: bool = False
    evidence: Evidence = Field(default="unverified", description=EVIDENCE_DESCRIPTION)
    evidence_detail: str | None = Field(default=None, description=f"{DETAIL_DESCRIPTION} It is null without a report.")
    replaced: PathText | None = Field(default=None, description="The earlier output that this one took the place of.")
    error: PathText | None = None
    error_type: str | None = Field(default=None, description="Of a `failed` row: a code such as `unsupported-target`.")
    warnings: list[PathText] = []


class BatchConfig(Record):
    """This says what became of the config of one training run."""

    path: PathText = Field(description="Relative to the root.")
    status: ConfigStatus = Field(
        description="`kept` means that the destination holds another file, which was not replaced."
    )
    destination: PathText | None = None
    target: str | None = None
    command: PathText | None = Field(default=None, description="The shell command that resumes the run, if one does.")
    obsolete_keys: dict[PathText, PathText] = Field(default={}, description="The keys left to do by hand, with advice.")
    notes: list[PathText] = []
    warnings: list[PathText] = []
    error: PathText | None = None
    error_type: str | None = None


class BatchReport(Record):
    root: PathText
    out: PathText
    target: str = Field(description="Several targets are separated by commas.")
    dry_run: bool
    items: list[BatchItem]
    configs: list[BatchConfig] = []
    seconds: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(item.status for item in self.items))

    @property
    def failed(self) -> bool:
        return any(row.status == "failed" for rows in (self.items, self.configs) for row in rows)


class BlockPart(Record):
    """This describes one mixer or MLP of a block."""

    path: str = Field(description="Its key in the block's native config, such as `mixer.mixers.attention`.")
    kind: Literal["mixer", "mlp"]
    type: str
    settings: dict[str, JsonValue] = Field(description="Its main settings, by their native keys.")


class BlockSummary(Record):
    mixer: str | None
    mlp: str | None
    shared: bool = Field(description="Whether all its uses have the same weights, or the same input block.")
    input_block: bool = Field(default=False, description="Whether a transformer feeds its mixer, as in Zamba2.")
    parameters: int = Field(description="In one use of the block.")
    parts: list[BlockPart] = Field(default=[], description="Its mixers and MLPs, each followed by those inside it.")


class TargetFit(Record):
    fits: bool
    obstacles: list[str]
    model_type: str | None = Field(default=None, description="For `hf`, the type that it would write.")
    runs_in: str | None = Field(default=None, description=_RUNS_IN)


class EncoderSummary(Record):
    """This describes a vision encoder, whose blocks are named and counted apart from the decoder's."""

    hidden_size: int
    patch_size: tuple[int, int] = Field(description="The height and width of a patch, in pixels.")
    parameters: int = Field(description="With the patch embeddings and the adapter.")
    blocks: dict[str, BlockSummary]
    layout: list[str] = Field(description="The name of each block, in order.")


class Inspection(Origin):
    hidden_size: int
    vocab_size: int
    parameters: int
    tensors: int
    size: int = Field(description="Of the weights, in bytes.")
    dtypes: list[str]
    blocks: dict[str, BlockSummary]
    layout: list[str] = Field(description="The name of each block, in order.")
    prediction_blocks: list[str]
    vision_encoder: EncoderSummary | None = None
    has_optimizer: bool
    side_files: list[str]
    targets: dict[str, TargetFit]
    notes: list[str]
    warnings: list[str]
