"""Time the torch model against transformers on the CPU, with the same architecture and random float32 weights.

    python benchmarks/model.py [mamba] [ssd] [attention] [--threads N] [--repeats N]

The two sides take turns, and the best time of each is kept. The exit status is 1 if a ratio misses its target.
"""

import argparse
import platform
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from blockport.model.cache import Cache
from blockport.model.config import ModelConfig
from blockport.model.language_model import LanguageModel
from blockport.model.layers.linear import Linear

RMS = {"type": "rms_norm"}
BIASED = {"bias": {"enabled": True}}
PROMPT_TOKENS = 512
DECODED_TOKENS = 32

Clock = Callable[[], float]


@dataclass(frozen=True)
class Case:
    block: dict[str, Any]
    theirs: transformers.PretrainedConfig
    cache_argument: str
    forward_target: float
    decoding_target: float | None

    def ours(self) -> LanguageModel:
        config = {
            "hidden_size": self.theirs.hidden_size,
            "embeddings": {"vocab_size": self.theirs.vocab_size},
            "blocks": {"block": {**self.block, "normalization": RMS}},
            "num_blocks": self.theirs.num_hidden_layers,
            "head": {"normalization": RMS},
            "add_linear_biases": False,
            "tied_embedding_weight": True,
        }
        return LanguageModel(ModelConfig.parse(config), "torch").eval()


SSM_SIZES = {"hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 50280, "tie_word_embeddings": True}
CASES = {
    "mamba": Case(
        {"mixer": {"type": "mamba", "convolution_layer": BIASED, "dt_layer": BIASED}},
        transformers.MambaConfig(**SSM_SIZES),
        "cache_params",
        forward_target=2.5,
        decoding_target=None,
    ),
    "ssd": Case(
        {"mixer": {"type": "ssd", "convolution_layer": BIASED}},
        transformers.Mamba2Config(**SSM_SIZES, num_heads=24, n_groups=1),
        "cache_params",
        forward_target=1.0,
        decoding_target=1.0,
    ),
    "attention": Case(
        {
            "mixer": {"type": "attention", "heads": 9, "head_groups": 3, "rotary": {"type": "default"}},
            "mlp": {"intermediate_size": 1536, "gated": True},
        },
        transformers.LlamaConfig(
            hidden_size=576,
            num_hidden_layers=30,
            vocab_size=49152,
            num_attention_heads=9,
            num_key_value_heads=3,
            intermediate_size=1536,
            tie_word_embeddings=True,
        ),
        "past_key_values",
        forward_target=1.0,
        decoding_target=1.0,
    ),
}


def best_times(runs: list[Callable[[], object]], repeats: int, clock: Clock) -> list[float]:
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = clock()
            run()
            best[index] = min(best[index], clock() - start)
    return best


def matrix_products(model: LanguageModel) -> Callable[[], None]:
    """Return a call that runs only the linear layers and the head, which no forward pass can beat."""
    weights = [module.weight for module in model.modules() if isinstance(module, Linear)] + [model.output_weights]
    inputs = {width: torch.randn(PROMPT_TOKENS, width) for width in {weight.size(1) for weight in weights}}

    def run() -> None:
        for weight in weights:
            nn.functional.linear(inputs[weight.size(1)], weight)

    return run


def report(title: str, ours: float, theirs: float, unit: str, target: float | None) -> bool:
    met = target is None or theirs / ours >= target
    verdict = "" if target is None else f"  target {target:.1f}x: {'met' if met else 'MISSED'}"
    print(f"  {title:<9}{ours:8.2f} {unit}  transformers {theirs:8.2f} {unit}  {theirs / ours:5.2f}x{verdict}")
    return met


@torch.no_grad()
def measure(name: str, repeats: int, clock: Clock) -> bool:
    case = CASES[name]
    ours, theirs = case.ours(), transformers.AutoModelForCausalLM.from_config(case.theirs).eval()
    size, their_size = (sum(parameter.numel() for parameter in model.parameters()) for model in (ours, theirs))
    if size != their_size:
        raise SystemExit(f"The two {name} models differ: {size} and {their_size} parameters.")
    print(f"{name}, {size / 1e6:.0f}M parameters")

    # Reading the prompt into the caches is also the warm-up.
    prompt: Tensor = torch.randint(case.theirs.vocab_size, (1, PROMPT_TOKENS))
    cache, their_cache = Cache(), {case.cache_argument: theirs(prompt, use_cache=True)[case.cache_argument]}
    ours(prompt, cache=cache)

    passes = [partial(ours, prompt), partial(theirs, prompt, use_cache=False), matrix_products(ours)]
    our_pass, their_pass, floor = best_times(passes, repeats, clock)
    forward = report("forward", our_pass, their_pass, " s", case.forward_target)
    print(f"  {'products':<9}{floor:8.2f}  s")

    token = prompt[:, :1]
    steps = [partial(ours, token, cache=cache), partial(theirs, token, use_cache=True, **their_cache)]
    our_step, their_step = best_times(steps, DECODED_TOKENS, clock)
    return report("decoding", 1e3 * our_step, 1e3 * their_step, "ms", case.decoding_target) and forward


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits a busy machine")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"unknown case {min(unknown)}")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    # The cache arguments have the names that every supported version of transformers accepts.
    warnings.filterwarnings("ignore", ".*is deprecated", FutureWarning)
    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, {platform.machine()}, "
        f"{options.threads} thread(s), {'CPU' if options.cpu_time else 'wall'} time, 1 x {PROMPT_TOKENS} tokens"
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    results = [measure(name, options.repeats, clock) for name in options.cases or CASES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
