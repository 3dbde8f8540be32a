"""This is the `Format` of Megatron-LM. It imports the reader on first use, to keep start-up quick."""

import re
from collections.abc import Mapping
from contextlib import suppress

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.format import Format, Target
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Output, UnfitError
from blockport.converters.formats.pytorch.format import HUB_LAYOUTS
from blockport.converters.io.source import LocalSource, Source
from blockport.errors import CheckpointError

NAME = "megatron"
TRACKER = "latest_checkpointed_iteration.txt"
COMMON_FILE = "common.pt"
BACKEND_FILE = "metadata.json"
RUN_CONFIG = "run_config.yaml"
RANK_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})((?:_[0-9]{3,5}){0,2})")
_ITERATION = re.compile(r"iter_([0-9]{7,18})")


def latest_iteration(run: Source) -> str:
    """Return the name of the folder that the trainer last marked as finished."""
    text = (run / TRACKER).file().read(0, 64).decode("utf-8-sig", errors="replace").strip()
    if text != "release" and not re.fullmatch("[0-9]{1,18}", text):
        raise CheckpointError(
            f"{run / TRACKER}: expected a number or `release`, found {text!r}. Name the folder of one iteration."
        )
    return text if text == "release" else f"iter_{int(text):07}"


class MegatronFormat(Format):
    config_files = ()
    titles: Mapping[str, str] = {NAME: "Megatron-LM"}
    targets: Mapping[str, Target] = {}

    def detect(self, folder: Source, names: list[str]) -> bool:
        if "config.json" in names and any(name in names for name in HUB_LAYOUTS):
            return False  # The folder is an export, which may lie among its run's files.
        if any(name == ".metadata" or name.endswith(".distcp") for name in names):
            return COMMON_FILE in names or RUN_CONFIG in names or b"sharded_backend" in backend_of(folder)
        if COMMON_FILE in names and b"sharded_backend" in backend_of(folder):
            return True
        ranks = (name for name in names if RANK_FOLDER.fullmatch(name))
        return TRACKER in names or RANK_FILE in names or any((folder / name / RANK_FILE).is_file() for name in ranks)

    def is_run(self, names: list[str]) -> bool:
        return TRACKER in names and any(name == "release" or _ITERATION.fullmatch(name) for name in names)

    def is_part(self, name: str) -> bool:
        return bool(RANK_FOLDER.fullmatch(name)) or name == "modelopt_state"

    def is_unfinished(self, folder: Source) -> bool:
        """The trainer writes an iteration's number into the tracker only when all its ranks have saved."""
        if folder.local and (step := _ITERATION.fullmatch(folder.name)):
            with suppress(CheckpointError):  # Without a tracker, nothing says so.
                latest = _ITERATION.fullmatch(latest_iteration(LocalSource(folder.local.parent)))
                return bool(latest and int(step[1]) > int(latest[1]))
        return False

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        from blockport.converters.formats.megatron.reader import read_iteration, read_run

        return read_run(folder, names) if TRACKER in names else read_iteration(folder, names)

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        raise UnfitError(["blockport does not write Megatron-LM checkpoints"])


def backend_of(folder: Source) -> bytes:
    """Return the start of the file in which Megatron names a distributed layout, or nothing if there is none."""
    return (folder / BACKEND_FILE).file().read(0, 4096) if (folder / BACKEND_FILE).is_file() else b""
