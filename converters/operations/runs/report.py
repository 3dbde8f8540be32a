"""This is the report of a run's migration."""

from pydantic import Field

from blockport.converters.core.report import ConversionReport, MigrationReport, PathText, Record

RUN_REPORT_FILE = "blockport_run.json"


class RunReport(Record):
    source: PathText
    destination: PathText
    dry_run: bool
    step: int = Field(description="The number of steps that were done. Training goes on with the next.")
    command: PathText = Field(description="The shell command that resumes the run in Fast-LLM 0.4.")
    config_file: PathText = Field(description="The new training config, which the command names.")
    config: MigrationReport = Field(description="Its `obsolete_keys` are what is left to do before the launch.")
    checkpoint: ConversionReport
    notes: list[PathText] = Field(description="Of the config and the run as a whole. The checkpoint has its own.")
    warnings: list[PathText] = Field(description="All of them, with those of the config and the checkpoint.")
