"""Time each conversion against `cp -r` plus `sync` of its larger side, and against a transformers load and save.

Then measure the peak memory on very large checkpoints, and the time to start.
This needs 45 GB of disk, or 10 with `--no-large`.
"""

import argparse
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import checkpoints
from harness import BLOCKPORT, EXAMPLE, Measurement, copy_baseline, describe_machine, folder_size, measure, scratch

MEMORY_TARGET = 200
LOAD_AND_SAVE = """
import sys
from transformers import AutoModelForCausalLM, logging
logging.disable_progress_bar()
logging.set_verbosity_error()
AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3]).save_pretrained(sys.argv[2])
"""


@dataclass(frozen=True)
class Case:
    name: str
    write: Callable[[Path, float], None]
    options: str
    target: float = 1.4
    theirs: str | None = None
    """This is the dtype in which transformers loads and saves the side that is a Hugging Face folder."""


CASES = (
    Case(
        "Legacy to fast-llm, renamed",
        partial(checkpoints.write_legacy_hybrid, only_renamed=True),
        "--to fast-llm",
        1.15,
    ),
    Case(
        "Legacy to fast-llm, rewritten", partial(checkpoints.write_legacy_hybrid, only_renamed=False), "--to fast-llm"
    ),
    Case("Hugging Face to fast-llm", checkpoints.write_llama, "--to fast-llm", theirs="auto"),
    Case("fast-llm to Hugging Face", partial(checkpoints.write_llama, to="fast-llm"), "--to hf", theirs="auto"),
    Case("Tensor-parallel to Hugging Face", checkpoints.write_tensor_parallel, "--to hf", theirs="auto"),
    Case(
        "float32 to bfloat16",
        partial(checkpoints.write_llama, dtype="float32"),
        "--to hf --dtype bfloat16",
        theirs="bfloat16",
    ),
    Case("Experts to fast-llm", checkpoints.write_mixtral, "--to fast-llm", theirs="auto"),
)
LARGE = (
    (Case("Hugging Face to fast-llm, 20 GB", checkpoints.write_llama, "--to fast-llm"), 20),
    (Case("A 4 GB tensor to transpose", checkpoints.write_one_wide_mlp, "--to fast-llm"), 4),
)


@dataclass(frozen=True)
class Result:
    case: Case
    gigabytes: float
    copies: list[Measurement]
    ours: list[Measurement]
    theirs: list[Measurement]

    def ratios(self, runs: Sequence[Measurement]) -> list[float]:
        """Compare each time with the copy of the same round, since a disk's speed varies."""
        return [run.seconds / copy.seconds for run, copy in zip(runs, self.copies, strict=False)]

    @property
    def misses(self) -> list[str]:
        slow = statistics.median(self.ratios(self.ours)) > self.case.target
        return ["time"] * slow + ["memory"] * (_peak(self.ours) >= MEMORY_TARGET)

    def row(self) -> str:
        ratios = self.ratios(self.ours)
        cells = [self.case.name, f"{self.gigabytes:.1f}", f"{_seconds(self.copies):.1f}", f"{_seconds(self.ours):.1f}"]
        cells += [f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", f"{self.case.target}"]
        cells += [f"{_peak(self.ours):.0f}"]
        cells += [
            f"{statistics.median(self.ratios(self.theirs)):.1f}, {_peak(self.theirs):,.0f} MiB" if self.theirs else ""
        ]
        return f"| {' | '.join(cells)} |" + "".join(f" MISSED: {miss}" for miss in self.misses)


def _seconds(runs: Sequence[Measurement]) -> float:
    return statistics.median(run.seconds for run in runs)


def _peak(runs: Sequence[Measurement]) -> float:
    return max(run.peak_mib for run in runs)


def run(case: Case, gigabytes: float, rounds: int, parent: Path | None) -> Result:
    with scratch(parent) as folder:
        source, output, spare = (folder / name for name in ("source", "output", "spare"))
        case.write(source, gigabytes)
        result = Result(case, folder_size(source) / 1e9, [], [], [])
        for number in range(rounds):
            result.copies.append(copy_baseline(source, spare))
            result.ours.append(measure([*BLOCKPORT, "convert", source, output, *case.options.split()], then_sync=True))
            assert folder_size(output) < 1.01 * folder_size(source), "The source is not the larger side."
            if case.theirs and number < 2:
                stock = source if (source / "config.json").exists() else output
                result.theirs.append(
                    measure([sys.executable, "-c", LOAD_AND_SAVE, stock, spare, case.theirs], then_sync=True)
                )
                shutil.rmtree(spare)
            shutil.rmtree(output)
    print(result.row(), flush=True)
    return result


def start_up() -> bool:
    met = True
    for arguments, target in ((["--help"], 0.2), (["inspect", EXAMPLE], 0.6)):
        seconds = _seconds([measure([*BLOCKPORT, *arguments]) for _ in range(15)])
        print(f"blockport {arguments[0]}: {seconds:.2f} s (target {target}){' MISSED' * (seconds >= target)}")
        met &= seconds < target
    return met


def draw(results: Sequence[Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "blockport", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(results) + 1), layout="constrained")
    for shift, colour, label in ((-0.2, "#1f6feb", "blockport"), (0.2, "#b6bec8", "transformers, load and save")):
        runs = [(row, each.ours if shift < 0 else each.theirs, each) for row, each in enumerate(results)]
        runs = [entry for entry in runs if entry[1]]
        ratios = [statistics.median(each.ratios(measured)) for _, measured, each in runs]
        bars = axes.barh([row + shift for row, _, _ in runs], ratios, 0.38, color=colour, label=label)
        labels = [f"{ratio:.2f}, {_peak(entry[1]):,.0f} MiB" for ratio, entry in zip(ratios, runs, strict=True)]
        axes.bar_label(bars, labels, padding=4, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="#57606a", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(results)), [each.case.name for each in results])
    axes.set_xlabel("Time against cp -r plus sync, and peak memory")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None}, bbox_inches="tight", pad_inches=0.2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    parser.add_argument("--no-large", action="store_true")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the working directory)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()

    print(describe_machine())
    print("| Path | GB | Copy, s | blockport, s | Against the copy | Target | Peak MiB | transformers |")
    print("| --- " * 8 + "|")
    chosen = [case for case in CASES if arguments.only in case.name]
    results = [run(case, arguments.gigabytes, arguments.rounds, arguments.folder) for case in chosen]
    if arguments.chart:
        draw(results, arguments.chart)
    for case, gigabytes in () if arguments.no_large else LARGE:
        if arguments.only in case.name:
            results.append(run(case, gigabytes, 1, arguments.folder))
    return 0 if start_up() and not any(result.misses for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
