"""This is the `Format` of bare PyTorch weights. It finds them by their names, and imports the reader on first use."""

import re
from collections.abc import Collection, Mapping

from blockport.converters.containers import training_state
from blockport.converters.containers.folder import ADAPTER_WEIGHTS, INDEX_FILE, SINGLE_FILE, TORCH_FILE, TORCH_INDEX
from blockport.converters.containers.foreign import FSDP_FOLDER, possible_weights
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.format import Format, Target
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Output, UnfitError
from blockport.converters.formats.native import CONFIG_FILE, MODEL_TYPE
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import Source

NAME = "pytorch"
METADATA = ".metadata"
HUB_LAYOUTS = (SINGLE_FILE, INDEX_FILE, TORCH_FILE, TORCH_INDEX)
_OF_ACCELERATE = (FSDP_FOLDER, "pytorch_model_fsdp.bin")
_STATE_DICT = re.compile(r"(?!.*-[0-9]+-of-[0-9]+\.).*\.(pth?|bin|ckpt|safetensors)")


def find_weights(names: Collection[str]) -> str | None:
    """Return the file or folder that holds a model's weights, if there is no doubt which one does."""
    if known := next((name for name in (*HUB_LAYOUTS, METADATA, *_OF_ACCELERATE) if name in names), None):
        return known
    files = [name for name in possible_weights(names) if len(names) == 1 or not training_state.is_state_file(name)]
    return files[0] if len(files) == 1 and _STATE_DICT.fullmatch(files[0]) and files[0] not in ADAPTER_WEIGHTS else None


def is_native(config: Mapping[str, object]) -> bool:
    """A native config that a person wrote names no type. Neither does one of mamba-ssm, which has a `d_model`."""
    return config.get("model_type") == MODEL_TYPE or not {"model_type", "d_model"} & config.keys()


class PyTorchFormat(Format):
    config_files = ()
    titles: Mapping[str, str] = {NAME: "PyTorch"}
    targets: Mapping[str, Target] = {}

    def detect(self, folder: Source, names: list[str]) -> bool:
        weights = find_weights(names) if CONFIG_FILE in names else None
        if weights in (TORCH_FILE, TORCH_INDEX):  # The native format itself has only safetensors.
            return is_native(read_document(folder / CONFIG_FILE))
        return weights not in (None, *HUB_LAYOUTS)

    def is_part(self, name: str) -> bool:
        return name in (FSDP_FOLDER, "optimizer_0")

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        from blockport.converters.formats.pytorch.reader import read

        return read(folder, names, options)

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        raise UnfitError(["blockport does not write weights without their config"])
