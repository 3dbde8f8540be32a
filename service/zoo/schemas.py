"""These schemas describe models, revisions and uploads in the REST API."""

import datetime
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from blockport.converters.core import display
from blockport.converters.core.evidence import DETAIL_DESCRIPTION, EVIDENCE_DESCRIPTION, Evidence
from blockport.converters.core.options import Size
from blockport.converters.core.report import ConversionReport, Inspection, ParityReport
from blockport.converters.operations.options import ConvertOptions

MAX_MESSAGE = 1000
PARENT_DESCRIPTION = (
    "The id of the revision whose card you started from. If someone has changed the card since, theirs is not replaced."
)
_LARGEST_HUB_DOWNLOAD = 50 * 10**9
CREATOR_DESCRIPTION = (
    "The name of the token that asked for it, or `local` on a server without tokens. Null for an older record."
)
_MAX_AMOUNT = 2**62
_NO_NUL = r"^[^\x00]*$"

Parity = Literal["passed", "failed", "unverified"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
RevisionId = Annotated[str, Field(pattern="^[0-9a-f]{7,40}$")]
Amount = Annotated[int, Field(ge=0, le=_MAX_AMOUNT)]
SizeBound = Annotated[Size, Field(le=_MAX_AMOUNT)]
Term = Annotated[str, Field(max_length=200, pattern=_NO_NUL)]


def size_warnings(sizes: Mapping[str, int]) -> list[str]:
    """Warn of the files, given by their paths, that Hugging Face clients refuse to download over plain HTTP."""
    if not (large := [path for path, size in sizes.items() if size > _LARGEST_HUB_DOWNLOAD]):
        return []
    return [
        f"Hugging Face clients cannot download a file of over 50 GB from this server: {display.some(large)}. "
        "Fetch the model with `blockport pull`, or convert it with a smaller `max_shard_size`."
    ]


class Content(BaseModel):
    size: Amount
    sha256: Sha256


class File(Content):
    path: str


class RevisionLink(BaseModel):
    model: str = Field(examples=["team/hybrid"])
    revision: str = Field(description="The revision's id: 40 hex digits.")

    @computed_field(description="Where to get all its files as a tar.")  # type: ignore[prop-decorator]
    @property
    def archive_url(self) -> str:
        return f"{self.url}/archive"

    @property
    def url(self) -> str:
        return f"/v1/models/{self.model}/revisions/{self.revision}"

    @property
    def reference(self) -> str:
        return f"{self.model}@{self.revision}"


class RevisionSummary(RevisionLink):
    created_at: datetime.datetime
    created_by: str | None = Field(default=None, description=CREATOR_DESCRIPTION)
    message: str | None
    size: int = Field(description="The size of all its files, in bytes.")
    format: str | None
    parameters: int | None
    mixers: list[str] = Field(description="The types of mixer in its blocks.")
    parity: Parity = Field(
        description="The verdict of the newest report that compared its logits with the revision that it was converted "
        "from, with recorded logits, or with transformers alone. A skipped check leaves it unchanged. So does any "
        "other comparison, unless that shows that blockport misreads the revision itself."
    )
    evidence: Evidence = Field(default="unverified", description=EVIDENCE_DESCRIPTION)
    reported_by_uploader: bool = Field(
        default=False,
        description="Whether `evidence` rests on a report that was uploaded with the files, and lists their hashes. "
        "The server has not run those checks, so they do not count for `parity`.",
    )

    @computed_field(description="Whether `parity` is `passed`.")  # type: ignore[prop-decorator]
    @property
    def verified(self) -> bool:
        return self.parity == "passed"


class Lineage(BaseModel):
    source: str = Field(
        description="The revision that was converted, as `owner/name@revision`; `private`; or `folder:PATH`."
    )
    tokenizer: str | None = Field(description="The revision that gave its tokenizer, named in the same way.")
    adapter: str | None = Field(default=None, description="The PEFT adapter that was merged into the source.")
    options: ConvertOptions
    blockport_version: str
    reported_by_uploader: bool = Field(default=False, description="Whether it was converted elsewhere.")


class StoredReport(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    kind: Literal["conversion", "parity"]
    created_at: datetime.datetime
    report: ConversionReport | ParityReport = Field(union_mode="left_to_right")
    verdict: Parity = Field(default="unverified", description="What the report shows about this revision, if anything.")
    reported_by_uploader: bool = Field(default=False, description="Whether it came with the files.")


class Revision(RevisionSummary):
    evidence_detail: str = Field(default="", description=DETAIL_DESCRIPTION)
    files: list[File]
    code_date: datetime.date | None = Field(description="As given with the upload. The default of its conversions.")
    architecture: Inspection | None = Field(description="As the server's release of blockport reads its files.")
    architecture_error: str | None = Field(description="Why `architecture` is null.")
    lineage: Lineage | None = Field(description="Null for an upload, unless its own report lists its hashes.")
    reports: list[StoredReport]

    @computed_field(description="What may keep a client from using its files.")  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return size_warnings({file.path: file.size for file in self.files})


class Model(BaseModel):
    id: str = Field(examples=["team/hybrid"])
    created_at: datetime.datetime
    tags: dict[str, str] = Field(description="The revision id of each tag.")
    latest: RevisionSummary | None = Field(description="The revision that `main` names.")


class Search(BaseModel):
    """These filters select models. All but `search` and `owner` look at a model's newest revision."""

    search: Term | None = Field(default=None, description="Part of `owner/name`, in any case.")
    owner: Term | None = None
    format: Term | None = None
    mixer: list[Term] = Field(default=[], max_length=20, description="A type of mixer. Repeat it to ask for several.")
    parity: Parity | None = None
    evidence: Evidence | None = None
    reported_by_uploader: bool | None = Field(
        default=None, description="`false` leaves out what only an uploader says."
    )
    min_size: SizeBound | None = Field(default=None, description="In bytes, or with a unit: `2GB`.")
    max_size: SizeBound | None = None
    min_parameters: Amount | None = None
    max_parameters: Amount | None = None


class TagRequest(BaseModel):
    revision: Term = Field(description="A revision id, or another tag.")


class UploadRequest(BaseModel):
    files: list[Content]


class MissingPart(BaseModel):
    offset: int
    size: int
    url: str = Field(description="PUT these bytes of the file here.")


class MissingFile(Content):
    parts: list[MissingPart]
    complete_url: str = Field(description="POST here once the parts have been sent.")


class UploadPlan(BaseModel):
    missing: list[MissingFile]


class CommitRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: dict[str, Sha256] = Field(description="The sha256 of each of the revision's files, by its path.")
    code_date: datetime.date | None = None
    message: str | None = Field(default=None, max_length=MAX_MESSAGE, pattern=_NO_NUL)
    parent: RevisionId | None = Field(default=None, description=PARENT_DESCRIPTION)
