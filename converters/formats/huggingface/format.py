"""This is the `Format` of Hugging Face. It imports the families on first use, to keep start-up quick."""

from collections.abc import Mapping
from functools import cached_property

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.format import FitCheck, Format, Target
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Output
from blockport.converters.formats.native import CONFIG_FILE, MODEL_TYPE
from blockport.converters.io.source import Source


class HuggingFaceFormat(Format):
    config_files = (CONFIG_FILE,)
    config_words = ("model_type", "d_model")
    titles: Mapping[str, str] = {"huggingface": "Hugging Face", "mamba_ssm": "mamba-ssm"}

    @cached_property
    def targets(self) -> dict[str, Target]:
        from blockport.converters.formats.huggingface.families import STOCK, WRITABLE, vision
        from blockport.converters.formats.huggingface.requirements import runs_in

        description = "A Hugging Face folder of exactly this type."
        exact = {
            f"hf:{name}": Target(description, runs_in=runs_in(name), standalone=name in STOCK) for name in WRITABLE
        }
        exact |= {
            f"hf:{name}": Target(description, runs_in=runs_in(name), standalone=name in vision.STOCK, vision=True)
            for name in vision.WRITABLE
        }
        return {"hf": Target("A folder that `from_pretrained` loads.", standalone=True, vision=True), **exact}

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        from blockport.converters.formats.huggingface.reader import read

        return read(folder, names, options)

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        from blockport.converters.formats.huggingface.writer import Writer

        return Writer(checkpoint).write(target.partition(":")[2] or None)

    def fit_check(self, checkpoint: Checkpoint) -> FitCheck:
        from blockport.converters.formats.huggingface.writer import Writer

        writer = Writer(checkpoint)  # One writer serves all targets, so that each family is tried once.

        def check(target: str) -> str | None:
            model_type = target.partition(":")[2] or None
            output = writer.write(model_type)
            return None if model_type else str(output.settings.get("model_type", MODEL_TYPE))

        return check
