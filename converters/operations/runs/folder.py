"""This module knows where Fast-LLM's trainer keeps things in its experiment folder."""

import re
from pathlib import Path

from blockport.converters.core.report import ConversionReport
from blockport.converters.io.source import LocalSource
from blockport.errors import CheckpointError

RESUME = "fast-llm-resume"
"""This is the target that writes what the trainer keeps in checkpoint/STEP."""
SAVED_CONFIG = "config.yaml"
"""The trainer writes its config to this file at every launch."""
STEP_FOLDERS = ("checkpoint", "checkpoints")
"""Early versions used the second name."""


def saved_steps(run: Path) -> list[Path]:
    """List the folders of the run's training checkpoints, finished or not, from the first step to the last."""
    holder = next((run / name for name in STEP_FOLDERS if (run / name).is_dir()), None)
    steps = [holder / name for name in LocalSource(holder).names() if re.fullmatch("[0-9]+", name)] if holder else []
    return sorted(filter(Path.is_dir, steps), key=lambda step: int(step.name))


def is_finished(step: Path) -> bool:
    """The trainer writes the `ok` file last."""
    return (step / "ok").is_file()


def last_finished_step(run: Path) -> Path:
    names, steps = LocalSource(run).names(), saved_steps(run)
    if finished := list(filter(is_finished, steps)):
        return finished[-1]
    if steps:
        raise CheckpointError(
            f"{steps[-1].parent}: no checkpoint has the `ok` file that the trainer writes last. "
            "If one is whole and only lost that empty file, create it there and try again."
        )
    if owner := run_of(run.absolute()):
        advice = f"This is one step of a run. Name the run's folder, {owner}."
    elif "export" in names:
        advice = (
            "A run resumes only from those. To start anew from an export, run `blockport convert --to fast-llm` on it, "
            "and then `blockport migrate-config --pretrained`."
        )
    else:
        advice = "Name the folder that the run's `run.experiment_dir` named."
    raise CheckpointError(f"{run}: expected a run's folder, with its checkpoints in checkpoint/STEP. {advice}")


def run_of(step: Path) -> Path | None:
    """Return the run that holds `checkpoint/STEP` or `export/FORMAT/STEP`, or None for any other path."""
    if not step.name.isdigit():
        return None
    if step.parent.name in STEP_FOLDERS:
        return step.parent.parent
    return step.parents[2] if step.parent.parent.name == "export" else None


def warn_if_taken_for_a_step(report: ConversionReport) -> list[str]:
    """Fast-LLM's trainer resumes from any checkpoint/STEP that has an `ok` file, and crashes unless it holds shards."""
    place = Path(report.destination).absolute()
    if report.target == RESUME or "ok" not in report.files or place.parent.name != "checkpoint" or not run_of(place):
        return []
    return [
        "This output serves as a `pretrained` model only. A trainer would take it for a checkpoint to resume from, and "
        f"crash. To resume, use the target {RESUME}, or `blockport migrate-run`."
    ]
