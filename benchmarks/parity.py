"""Measure the peak memory of verifying a 2 GB model, and whether it grows with depth.

    python benchmarks/parity.py [large] [wide] [narrow] [full] [--scratch DIR]

large   A 2 GB Llama in bfloat16, converted to `hf` with --full-run: the logits check and the independent one.
wide    That model at its depth and at ten times it, against itself. One block is stored and shared, which saves the
        disk but not the work, since every use is read and built anew.
narrow  A narrower Llama at both depths, with every block stored, converted as in `large`.
full    `large` at ten times the depth. It needs 31 GB of disk, so it runs only when named.

The exit status is 1 if a peak misses its target.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from harness import BLOCKPORT, describe_machine, folder_size, measure, scratch

import blockport

LIMIT_MIB = 1280
SLACK = 1.05
"""Two runs of one command differ by a few percent, as the allocator happens to place things."""
DEPTH = 12
RMS = {"type": "rms_norm"}


def llama(hidden_size: int, vocab_size: int, depth: int, *, shared: bool = False) -> dict[str, object]:
    mixer = {"type": "attention", "heads": hidden_size // 64, "head_groups": 4, "rotary": {"type": "default"}}
    mlp = {"intermediate_size": 4 * hidden_size, "gated": True}
    return {
        "hidden_size": hidden_size,
        "embeddings": {"vocab_size": vocab_size},
        "tied_embedding_weight": True,
        "add_linear_biases": False,
        "blocks": {"block": {"mixer": mixer, "mlp": mlp, "normalization": RMS, "share_weights": shared}},
        "num_blocks": depth,
        "head": {"normalization": RMS},
    }


def peak(name: str, config: dict[str, object], folder: Path, *, convert: bool) -> float:
    source, output = folder / "source", folder / "output"
    blockport.init(config, source, dtype="bfloat16")
    if convert:
        result = measure([*BLOCKPORT, "convert", source, output, "--to", "hf", "--full-run"])
        checks = json.loads((output / "blockport_report.json").read_text())["checks"]
        if any(check["status"] != "passed" for check in checks.values()):
            sys.exit(f"A check did not run, so the peak means nothing: {checks}")
        shutil.rmtree(output)
    else:
        result = measure([*BLOCKPORT, "verify", source, source, "--full-run"])
    size = folder_size(source) / 1e9
    shutil.rmtree(source)
    depth = config["num_blocks"]
    print(f"{name:<7}{depth:>4} blocks {size:6.2f} GB {result.peak_mib:7.0f} MiB {result.seconds:7.1f} s", flush=True)
    return result.peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--scratch", type=Path)
    arguments = parser.parse_args()
    depths = (DEPTH, 10 * DEPTH)
    cases = {
        "large": [llama(2048, 128256, DEPTH)],
        "wide": [llama(2048, 128256, depth, shared=True) for depth in depths],
        "narrow": [llama(768, 32000, depth) for depth in depths],
        "full": [llama(2048, 128256, depth) for depth in depths],
    }
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(cases)}")
    print(describe_machine())
    missed = []
    with scratch(arguments.scratch) as folder:
        for name in arguments.cases or ("large", "wide", "narrow"):
            peaks = [peak(name, config, folder, convert=name != "wide") for config in cases[name]]
            if max(peaks) >= LIMIT_MIB or peaks[-1] > SLACK * peaks[0]:
                missed.append(name)
    sys.exit(f"Missed the target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
