"""A conversion's request and result have these shapes, in the API and in the database."""

from pydantic import Field

from blockport.converters.core.report import ConversionReport
from blockport.converters.operations.options import ConvertOptions
from blockport.service.jobs.engine.schemas import Result, Summary
from blockport.service.jobs.kinds.requests import Destination, Device, Recording, Source, request_config
from blockport.service.zoo.schemas import RevisionLink


class ConversionFields(ConvertOptions):
    verify: bool = Field(
        default=True,
        description="Compare the logits of source and output before publishing. "
        "If this is left out and the check needs a torch that the server lacks, the job runs unverified and warns.",
    )
    tokenizer: str | None = Field(
        default=None, description="A model of the zoo, as `owner/name[@revision]`, whose tokenizer to add."
    )
    device: Device = "cpu"

    @property
    def options(self) -> ConvertOptions:
        return ConvertOptions(**{name: getattr(self, name) for name in ConvertOptions.model_fields})


class ConversionRequest(ConversionFields):
    model_config = request_config({"source": "team/legacy", "to": "fast-llm", "destination": "team/current"})

    source: Source
    destination: Destination
    reference: Recording = None
    adapter: str | None = Field(
        default=None, description="A model of the zoo, as `owner/name[@revision]`, whose PEFT adapter to merge."
    )


class ConversionResult(RevisionLink, Result):
    report: ConversionReport

    def summary(self) -> Summary:
        return Summary([self.reference], self, report_is_stored=True)
