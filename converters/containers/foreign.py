"""This module recognises, by the names of their files, weights in forms that blockport does not read."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from blockport.converters.containers.folder import ADAPTER_WEIGHTS, is_weight_file
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.io.litter import is_litter

FSDP_FOLDER = "pytorch_model_fsdp_0"
_OTHER_WEIGHTS = re.compile(
    r".*\.(distcp|nemo|keras|hdf5|tflite|pdparams|ggml|ocdbt|npz|pt2|data-\d+-of-\d+|(pth?|ckpt)\.\w+)|.*model.*\.pkl"
)
_ARCHIVE = re.compile(r".*\.(zip|7z|tgz|tar(\.\w+)?)")
_NO_WEIGHTS = re.compile(r"training_args\.bin|(rng_state|scheduler|scaler)(_\d+)?\.(pth?|bin)")
_FORMS = [
    (
        r".*_(model|optim)_states\.pt",
        "a training state of DeepSpeed",
        "Gather its weights with DeepSpeed's zero_to_fp32.py, and put the model's config.json beside them.",
    ),
    (r".*\.(gguf|ggml|onnx|tflite)", "a model exported for inference", "Convert the checkpoint that it was made from."),
]


def possible_weights(names: Collection[str]) -> list[str]:
    """Return the files that may hold weights. A `.bin` with an `.idx` beside it is a tokenized data set."""
    indexed = {name.removesuffix(".idx") + ".bin" for name in names if name.endswith(".idx")}
    return [
        name
        for name in names
        if (is_weight_file(name) or _OTHER_WEIGHTS.fullmatch(name))
        and not (is_litter(name) or name in indexed or _NO_WEIGHTS.fullmatch(name))
    ]


def known_form(names: Collection[str]) -> str | None:
    """Say which other program's format these files are in, and how to get a checkpoint out of it."""
    if sign := next((name for name in names if name in ADAPTER_WEIGHTS), None):
        return (
            f"It holds a PEFT adapter without its base model ({sign}). "
            f"Convert that model, and name this adapter with {option('adapter')}."
        )
    for pattern, form, remedy in _FORMS:
        if sign := next((name for name in names if re.fullmatch(pattern, name) and not is_litter(name)), None):
            return f"It holds {form} ({sign}), which blockport cannot read. {remedy}"
    return None


def why_unreadable(names: Collection[str]) -> str | None:
    """Explain the files of a folder that is no checkpoint. The answer is None if none of them may hold weights."""
    weights = possible_weights(names)
    if ".metadata" not in names and (chunks := [name for name in weights if name.endswith(".distcp")]):
        return (
            f"It holds chunks of a torch.distributed.checkpoint save ({some(chunks)}), but not the hidden file "
            ".metadata, which is written last. If the save was finished, copy that file too."
        )
    if weights or (weights := [name for name in names if name == FSDP_FOLDER]):
        form = "a torch.distributed.checkpoint save" if ".metadata" in names else some(weights)
        form += " from accelerate" * any(re.fullmatch(r"random_states_\d+\.pkl", name) for name in names)
        return known_form(names) or (
            f"It holds {form}, but no config that describes a model. If these are a model's weights, put its "
            f"config.json beside them, or give it with {option('source_config')}."
        )
    if archives := [name for name in names if _ARCHIVE.fullmatch(name) and not is_litter(name)]:
        return f"It holds {some(archives)}, and blockport does not look into archives. Unpack any that holds a model."
    return None


def is_optimizer_state(path: str) -> bool:
    """Tell whether a file or folder is where transformers' Trainer, accelerate or DeepSpeed keep their optimizer."""
    first = PurePosixPath(path).parts[0]
    return bool(
        re.fullmatch(r"(.*[-_])?optim(izer)?([-_].*)?\.(pth?|bin|safetensors)|optimizer(_\d+)?|global_step\d+", first)
    )
