"""Time every available back end against the reference, kernel by kernel, at the sizes of a 130M model.

    python benchmarks/backends.py [KERNEL ...] [--device cuda] [--dtype bfloat16] [--tokens N] [--repeats N]

The back ends take turns, and the best time of each is kept. The error is the largest difference from the reference,
as a share of the reference's largest value.
"""

import argparse
import platform
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blockport.model.kernels import Backend, available_backends, get_backend

# This file must not be named kernels.py: transformers would import it in the benchmarks beside it.
KERNELS = ["causal_conv", "selective_scan", "ssd_scan", "delta_rule", "attention", "experts"]


def arguments(kernel: str, tokens: int, past: int, device: torch.device, dtype: torch.dtype) -> list[Any]:
    """Return a call that reads `tokens` after `past` earlier ones."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def rate(*shape: int) -> Tensor:
        return torch.rand(shape, device=device) / 10

    def state(*shape: int) -> Tensor | None:
        return normal(1, *shape).float() if past else None

    match kernel:
        case "causal_conv":
            return [
                normal(1, tokens, 1536),
                normal(1536, 4),
                normal(1536),
                "silu",
                normal(1, 3, 1536) if past else None,
            ]
        case "selective_scan":
            B, C = normal(2, 1, tokens, 1, 16)
            return [normal(1, tokens, 1536), rate(1, tokens, 1536), -160 * rate(1536, 16), B, C, state(1536, 16)]
        case "ssd_scan":
            B, C = normal(2, 1, tokens, 1, 128)
            return [normal(1, tokens, 24, 64), -rate(1, tokens, 24), B, C, state(24, 64, 128)]
        case "delta_rule":
            q, k, v = F.normalize(normal(3, 1, tokens, 6, 128), dim=-1)
            return [q, k, v, -rate(1, tokens, 6, 1), 10 * rate(1, tokens, 6), state(6, 128, 128)]
        case "attention":
            return [normal(1, 12, tokens, 64), *normal(2, 1, 4, past + tokens, 64), 0.125, 256, None, 0.0]
        case _:
            weights, chosen = rate(tokens, 8).topk(2)
            return [normal(tokens, 768), chosen, weights, normal(8, 1024, 768), normal(8, 768, 512), "silu", True]


def measure(
    kernel: str, call: list[Any], backends: list[Backend], repeats: int, clock: Callable[[], float]
) -> list[str]:
    # The first call compiles, so it gives the output and is not timed.
    outputs, declined = [], []
    for backend in backends:
        backend.declined.clear()
        result = getattr(backend, kernel)(*call)
        outputs.append((result[0] if isinstance(result, tuple) else result).float())
        declined.append("".join(f"  fell back: {reason}" for _, reason in backend.declined))
    best = [float("inf")] * len(backends)
    for _ in range(repeats):
        for index, backend in enumerate(backends):
            start = clock()
            getattr(backend, kernel)(*call)
            best[index] = min(best[index], clock() - start)
    errors = [float((output - outputs[0]).abs().max() / outputs[0].abs().max()) for output in outputs]
    return [
        f"  {backend.name:<10}{1e3 * seconds:10.3f} ms {best[0] / seconds:8.2f}x  error {error:.0e}{note}"
        for backend, seconds, error, note in zip(backends, best, errors, declined, strict=True)
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"any of {', '.join(KERNELS)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    device = options.device
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"unknown kernel {min(unknown)}")
    if min(options.tokens, options.repeats, options.threads) < 1:
        parser.error("--tokens, --repeats and --threads must be at least 1")
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        parser.error(f"--device must be cpu or a CUDA GPU that torch can find, not {device}")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    hardware = f"{platform.machine()}, {options.threads} thread(s)"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else hardware
    print(f"torch {torch.__version__}, {hardware}, {options.dtype}")
    backends = [get_backend(name, device) for name in available_backends(device)]
    for kernel in options.kernels or KERNELS:
        # A back end that has no kernel of its own for this would only repeat the row of the one below it.
        own = list({getattr(backend, kernel): backend for backend in reversed(backends)}.values())
        own.sort(key=backends.index)
        for title, tokens, past in ((f"{options.tokens} tokens", options.tokens, 0), ("decoding", 1, options.tokens)):
            call = arguments(kernel, tokens, past, device, getattr(torch, options.dtype))
            print(f"{kernel}, {title}", *measure(kernel, call, own, options.repeats, clock), sep="\n")


if __name__ == "__main__":
    main()
