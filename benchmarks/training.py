"""Time a training step of one block of each recurrent mixer against its forward pass, on the CPU.

    python benchmarks/training.py [--tokens N] [--threads N] [--cpu-time]

It also prints the size of what is saved for the backward pass. The exit status is 1 if a ratio misses its target.
"""

import argparse
import sys
import time

import torch
from torch import Tensor

from blockport.model.config import ModelConfig
from blockport.model.language_model import LanguageModel
from model import Clock, best_times

TARGET = 5.0
MIXERS = {
    "mamba": {},
    "mamba_2": {"d_inner": 1536, "d_xb": 384},
    "ssd": {},
    "discrete_mamba_2": {},
    "gdn": {"key_heads": 6, "value_heads": 12, "key_head_dim": 64, "value_head_dim": 64},
    "kda": {"heads": 12, "head_dim": 64},
}


def measure(mixer: str, tokens: int, clock: Clock) -> bool:
    # The vocabulary is tiny and there is no MLP, so that neither hides the mixer's cost.
    blocks = {"block": {"mixer": {"type": mixer, **MIXERS[mixer]}}}
    config = ModelConfig.parse(
        {"hidden_size": 768, "embeddings": {"vocab_size": 64}, "blocks": blocks, "num_blocks": 1}
    )
    model, ids = LanguageModel(config, "torch"), torch.randint(64, (1, tokens))
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def step() -> None:
        model(ids).square().mean().backward()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        step()
    forward, training = best_times([torch.no_grad()(lambda: model(ids)), step], 3, clock)
    met = training / forward <= TARGET
    print(
        f"{mixer:<17} forward {forward:5.2f} s  step {training:5.2f} s  {training / forward:4.1f}x  "
        f"saved {sum(saved.values()) / 2**20:4.0f} MiB  target {TARGET:.0f}x: {'met' if met else 'MISSED'}"
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    clock = time.process_time if options.cpu_time else time.perf_counter
    results = [measure(mixer, options.tokens, clock) for mixer in MIXERS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
