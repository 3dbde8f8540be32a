"""Time each conversion against `cp -r` plus `sync` of its larger side, and against a transformers load and save.

Do so on a disk, and again in tmpfs, which stands for storage so fast that the processor is the limit.
Time each with --verify too: the legacy migrations in every round, and those that run a model in the first only.
Then measure the peak memory on very large checkpoints, and the time to start.
This needs 45 GB of disk, or 10 with `--no-large`, and 5 GB of tmpfs.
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
TIME_TARGETS = {"disk": (1.15, 1.4), "tmpfs": (1.2, 1.5)}
"""Each setting has one ratio to the copy for a conversion that only renames, and one for the others."""
VERIFIED_TIME_TARGET, VERIFIED_MEMORY_TARGET = 2, 256
"""A verified legacy migration is held to this multiple of an unverified one, and to this many MiB."""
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
    only_renames: bool = False
    theirs: str | None = None
    """This is the dtype in which transformers loads and saves the side that is a Hugging Face folder."""

    @property
    def is_legacy(self) -> bool:
        return self.name.startswith("Legacy")


CASES = (
    Case(
        "Legacy to fast-llm, renamed",
        partial(checkpoints.write_legacy_hybrid, only_renamed=True),
        "--to fast-llm",
        only_renames=True,
    ),
    Case(
        "Legacy to fast-llm, rewritten", partial(checkpoints.write_legacy_hybrid, only_renamed=False), "--to fast-llm"
    ),
    Case("Hugging Face to fast-llm", checkpoints.write_llama, "--to fast-llm", theirs="auto"),
    Case("fast-llm to Hugging Face", partial(checkpoints.write_llama, to="fast-llm"), "--to hf", theirs="auto"),
    Case("Tensor-parallel to Hugging Face", checkpoints.write_tensor_parallel, "--to hf", theirs="auto"),
    Case("Megatron-LM to Hugging Face", checkpoints.write_megatron, "--to hf", theirs="auto"),
    Case(
        "float32 to bfloat16",
        partial(checkpoints.write_llama, dtype="float32"),
        "--to hf --dtype bfloat16",
        theirs="bfloat16",
    ),
    Case("bfloat16 to float16", checkpoints.write_llama, "--to hf --dtype float16", theirs="float16"),
    Case("Experts to fast-llm", checkpoints.write_mixtral, "--to fast-llm", theirs="auto"),
)
LARGE = (
    (Case("Hugging Face to fast-llm, 20 GB", checkpoints.write_llama, "--to fast-llm"), 20),
    (Case("A 4 GB tensor to transpose", checkpoints.write_one_wide_mlp, "--to fast-llm"), 4),
)


@dataclass(frozen=True)
class Result:
    case: Case
    setting: str
    gigabytes: float
    copies: list[Measurement]
    ours: list[Measurement]
    theirs: list[Measurement]
    verified: list[Measurement]

    def ratios(self, runs: Sequence[Measurement]) -> list[float]:
        """Compare each time with the copy of the same round, since a disk's speed varies."""
        return [run.seconds / copy.seconds for run, copy in zip(runs, self.copies, strict=False)]

    @property
    def target(self) -> float:
        renames, others = TIME_TARGETS[self.setting]
        return renames if self.case.only_renames else others

    @property
    def cost_of_verifying(self) -> float:
        return statistics.median(
            run.seconds / ours.seconds for run, ours in zip(self.verified, self.ours, strict=False)
        )

    @property
    def misses(self) -> list[str]:
        slow = statistics.median(self.ratios(self.ours)) > self.target
        misses = ["time"] * slow + ["memory"] * (_peak(self.ours) >= MEMORY_TARGET)
        if self.case.is_legacy and self.verified:
            misses += ["verified time"] * (self.cost_of_verifying > VERIFIED_TIME_TARGET)
            misses += ["verified memory"] * (_peak(self.verified) >= VERIFIED_MEMORY_TARGET)
        return misses

    def row(self) -> str:
        ratios = self.ratios(self.ours)
        cells = [self.case.name, f"{self.gigabytes:.1f}", f"{_seconds(self.copies):.2f}", f"{_seconds(self.ours):.2f}"]
        cells += [f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", f"{self.target}"]
        cells += [f"{_peak(self.ours):.0f}"]
        if self.verified:
            against = f"{self.cost_of_verifying:.2f}, {statistics.median(self.ratios(self.verified)):.2f}"
            cells += [f"{_seconds(self.verified):.2f}", against, f"{_peak(self.verified):,.0f}"]
        else:
            cells += [""] * 3
        if self.theirs:
            cells += [f"{statistics.median(self.ratios(self.theirs)):.1f}, {_peak(self.theirs):,.0f} MiB"]
        elif self.setting == "disk":
            cells += [""]
        return f"| {' | '.join(cells)} |" + "".join(f" MISSED: {miss}" for miss in self.misses)


def _seconds(runs: Sequence[Measurement]) -> float:
    return statistics.median(run.seconds for run in runs)


def _peak(runs: Sequence[Measurement]) -> float:
    return max(run.peak_mib for run in runs)


def run(case: Case, setting: str, gigabytes: float, rounds: int, parent: Path | None, *, verify: bool) -> Result:
    with scratch(parent) as folder:
        source, output, spare = (folder / name for name in ("source", "output", "spare"))
        case.write(source, gigabytes)
        result = Result(case, setting, folder_size(source) / 1e9, [], [], [], [])
        convert = [*BLOCKPORT, "convert", source, output, *case.options.split()]
        for number in range(rounds):
            result.copies.append(copy_baseline(source, spare))
            result.ours.append(measure(convert, then_sync=True))
            assert folder_size(output) < 1.01 * folder_size(source), "The source is not the larger side."
            if case.theirs and setting == "disk" and number < 2:
                stock = source if (source / "config.json").exists() else output
                result.theirs.append(
                    measure([sys.executable, "-c", LOAD_AND_SAVE, stock, spare, case.theirs], then_sync=True)
                )
                shutil.rmtree(spare)
            shutil.rmtree(output)
            if verify and (case.is_legacy or not number):
                # The command exits with 1, which ends the benchmark, unless the output is verified.
                result.verified.append(measure([*convert, "--verify"], then_sync=True))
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
    parser.add_argument("--only", action="append", help="the cases whose names have this text; may be repeated")
    parser.add_argument("--setting", choices=list(TIME_TARGETS), help="only this one (default: both)")
    parser.add_argument("--no-large", action="store_true")
    parser.add_argument("--no-verify", action="store_true", help="leave out the runs with --verify")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the working directory)")
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder in memory (default: /dev/shm)")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw, of the disk's figures")
    arguments = parser.parse_args()

    def chosen(case: Case) -> bool:
        return any(text in case.name for text in arguments.only or [""])

    if not any(map(chosen, (*CASES, *(case for case, _ in LARGE)))):
        parser.error(f"no case has that name; choose from: {'; '.join(case.name for case in CASES)}")
    if arguments.setting != "disk" and not arguments.tmpfs.is_dir():
        parser.error(f"there is no {arguments.tmpfs}; name a folder in memory with --tmpfs, or pass --setting disk")

    print(describe_machine())
    results: list[Result] = []
    for setting, folder in (("disk", arguments.folder), ("tmpfs", arguments.tmpfs)):
        if arguments.setting not in (None, setting):
            continue
        print(f"\n{setting}:\n| Path | GB | Copy, s | blockport, s | Against the copy | Target | Peak MiB |", end="")
        print(" Verified, s | Against unverified, and the copy | Verified, peak MiB |", end="")
        print(" transformers |\n" + "| --- " * 11 + "|" if setting == "disk" else "\n" + "| --- " * 10 + "|")
        measured = partial(run, setting=setting, parent=folder, verify=not arguments.no_verify)
        results += [
            measured(case, gigabytes=arguments.gigabytes, rounds=arguments.rounds) for case in CASES if chosen(case)
        ]
        if setting == "disk" and arguments.chart:
            draw(results, arguments.chart)
        if setting == "disk" and not arguments.no_large:
            results += [
                run(case, setting, gigabytes, 1, folder, verify=False) for case, gigabytes in LARGE if chosen(case)
            ]
    starts_in_time = bool(arguments.only) or start_up()
    return 0 if starts_in_time and not any(result.misses for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
