"""This module recognises, by their names, the files and folders in which trainers keep what they need to resume."""

import re

REASON = "A trainer's state, which belongs to the weights as that trainer saved them."

# These come from transformers' Trainer, accelerate, DeepSpeed, FSDP, Lightning, Composer, torchtune and Megatron-LM.
_FOLDER = re.compile(
    r"(optim(izers?)?|(lr_)?schedulers?|pytorch_model_fsdp|(train(er|ing)|rng|random|optim(izer)?|dataloader)_states?)"
    r"([-_]\d+)?|global_step_?\d+(_universal)?|(tmp-)?checkpoint[-_]\d+|(iter|step)[-_]\d+|mp_rank_[\d_]+|.+\.ckpt"
)
_FILE = re.compile(
    r"(.*[-_])?(optim(izer)?|scheduler|scaler|sampler|dataloader|custom_checkpoint|training_args"
    r"|(rng|random|optim|model|recipe|train(er|ing)|dl)_states?)([-_].*)?\.(pth?|bin|pkl|safetensors)"
    r"|pytorch_model_fsdp(_\w+)?\.bin|.*\.distcp|train(er|ing)_state\.json"
    r"|latest(_universal|_checkpointed_iteration\.txt)?|zero_to_fp32\.py"
)


def is_state_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def is_state_file(name: str) -> bool:
    return bool(_FILE.fullmatch(name))
