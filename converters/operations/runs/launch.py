"""This module writes the command that starts Fast-LLM 0.4 on a config."""

import math
import shlex
from pathlib import Path

from blockport.converters.core.draft import Draft

_USUAL_NODE = 8


def launch_command(config: Path, model_type: str, gpus: int, distributed: Draft) -> str:
    """`distributed` is that section of the old run's checkpoint, which tells how many GPUs a node had."""
    train = shlex.join(["fast-llm", "train", model_type, "--config", str(config)])
    if gpus == 1:
        return train
    local = distributed.count("local_world_size", _USUAL_NODE)
    node = local if 1 < local < distributed.count("world_size", 1) else max(local, _USUAL_NODE)
    if gpus <= node:
        place = f"--standalone --nproc_per_node {gpus}"
    else:
        node = math.gcd(gpus, node)
        place = f'--nnodes {gpus // node} --nproc_per_node {node} --node_rank "$NODE_RANK" --master_addr "$MASTER_ADDR"'
    # The trainer needs sets to have the same order in every process.
    return f"PYTHONHASHSEED=0 torchrun {place} --no_python {train}"
