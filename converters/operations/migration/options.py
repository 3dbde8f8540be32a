"""These are the options of a config's migration, which Python, the command line and the service share."""

from typing import Literal

from pydantic import Field

from blockport.converters.core.options import RevisionOptions


class MigrateOptions(RevisionOptions):
    to: Literal["blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split"] = Field(
        description="The spelling to write."
    )
    gpus: int | None = Field(
        default=None, gt=0, lt=2**31, description="The number of GPUs that will train, which 0.4's batch depends on."
    )
    pretrained: str | None = Field(
        default=None,
        min_length=1,
        description="The migrated checkpoint to start from. The service takes one of its own models: `owner/name`.",
    )
    strict: bool = Field(default=False, description="Fail while anything is left to do by hand.")
