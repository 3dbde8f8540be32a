"""This is the `Format` of Fast-LLM. It imports its readers and writers on first use, to keep start-up quick."""

from collections.abc import Mapping

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.format import FitCheck, Format, Target
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Output
from blockport.converters.core.settings import setting_at
from blockport.converters.formats.fast_llm.metadata import METADATA_FILE, STATE_DICT_INDEX, is_unfinished, weight_files
from blockport.converters.io.source import Source

_RESUME = "fast-llm-resume"
_COUNTS = ("optimizer.current_step", "completed_steps")
"""These are Adam's own count, which sets its bias correction, and the trainer's, which sets the learning rate."""


class FastLLMFormat(Format):
    config_files = (METADATA_FILE, STATE_DICT_INDEX)
    config_words = ("fast_llm", "checkpoint_version")
    titles: Mapping[str, str] = {
        "fast_llm": "Fast-LLM",
        "state_dict": "Fast-LLM state dict",
        "distributed": "Fast-LLM distributed",
    }
    targets: Mapping[str, Target] = {
        "fast-llm": Target("What Fast-LLM 0.4 loads.", "optional", "Fast-LLM 0.4", vision=True),
        "fast-llm-0.3": Target(
            "What Fast-LLM 0.3.0 loads: the last with Mamba 1 and the discrete mixer.", "optional", "Fast-LLM 0.3.0"
        ),
        "fast-llm-0.2-split": Target(
            "The last 0.2 spelling with an `ssm` section.", "optional", "Fast-LLM from before 0.3.0"
        ),
        _RESUME: Target(
            "A checkpoint that Fast-LLM resumes training from.", "required", "Fast-LLM 0.4's trainer", vision=True
        ),
    }

    def detect(self, folder: Source, names: list[str]) -> bool:
        # Each weight file holds a copy of the metadata, so the weights alone can be read.
        return super().detect(folder, names) or ("config.json" not in names and weight_files(names) is not None)

    def is_unfinished(self, folder: Source) -> bool:
        return is_unfinished(folder)

    def is_shard(self, name: str) -> bool:
        return weight_files([name]) is not None

    def needs_values(self, name: str) -> bool:
        return name.startswith("rank_")  # The layouts of flat training shards are told apart by their values.

    def step_counts(self, checkpoint: Checkpoint) -> Mapping[str, object]:
        return {path: setting_at(checkpoint.carried, ["fast_llm", "metadata", *path.split(".")]) for path in _COUNTS}

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        from blockport.converters.formats.fast_llm.reader import read

        return read(folder, names, options)

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        if target == _RESUME:
            from blockport.converters.formats.fast_llm.distributed.writer import write_resumable

            return write_resumable(checkpoint)
        from blockport.converters.formats.fast_llm.config_writing.write_config import DIALECTS
        from blockport.converters.formats.fast_llm.writer import write

        return write(checkpoint, DIALECTS[target])

    def fit_check(self, checkpoint: Checkpoint) -> FitCheck:
        from blockport.converters.formats.fast_llm.config_writing.write_config import DIALECTS, write_config

        def check(target: str) -> None:
            if target in DIALECTS:  # The config alone decides, and the table of tensors is much of the work.
                write_config(checkpoint.fork(), DIALECTS[target])
            else:
                self.write(checkpoint.fork(), target)

        return check
