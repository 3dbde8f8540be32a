"""This module reads one iteration of a Megatron-LM run, or the one that the run's folder names as its latest."""

from blockport.converters.containers import training_state
from blockport.converters.containers.folder import side_files
from blockport.converters.core.checkpoint import Checkpoint, Dropped
from blockport.converters.core.log import TENSORS
from blockport.converters.core.option_names import option
from blockport.converters.core.report import Origin
from blockport.converters.formats.megatron.config import read_config
from blockport.converters.formats.megatron.format import (
    NAME,
    RANK_FILE,
    RANK_FOLDER,
    RUN_CONFIG,
    TRACKER,
    latest_iteration,
)
from blockport.converters.formats.megatron.layouts import open_distributed, open_legacy
from blockport.converters.formats.megatron.settings import Settings
from blockport.converters.formats.megatron.tensors import WORDS, restore
from blockport.converters.formats.native import HUGGINGFACE_SECTION
from blockport.converters.io.source import Source
from blockport.converters.rewrites.rotary import deinterleave_rotary
from blockport.errors import CheckpointError


def read_run(run: Source, names: list[str]) -> Checkpoint:
    if (step := latest_iteration(run)) not in names:
        raise CheckpointError(
            f"{run}: expected the folder {step}, which {TRACKER} names, found none. Name the folder of one iteration."
        )
    checkpoint = read_iteration(run / step, (run / step).names())
    checkpoint.log.note(f"Read {step}, which {TRACKER} names as the latest iteration.")
    # The run's other folders hold its other iterations and its logs, which are no part of this checkpoint.
    others = tuple(name for name in names if name != step and not (run / name).is_file())
    files, dropped = side_files(run, {step, TRACKER, *others})
    return checkpoint.replace(
        side_files=files | checkpoint.side_files, dropped=checkpoint.dropped + dropped, unrelated=others
    )


def read_iteration(folder: Source, names: list[str]) -> Checkpoint:
    legacy = RANK_FILE in names or any(map(RANK_FOLDER.fullmatch, names))
    iteration = open_legacy(folder, names) if legacy else open_distributed(folder, names)
    settings, shapes = iteration.settings, {shard.name: shard.tensor.shape for shard in iteration.shards}
    config, trace = read_config(settings, shapes, next(iter(shapes.get(WORDS, ())), None))
    tensors, copies = restore(config, iteration.shards, folder, by_rank=legacy)
    if settings.flag("rotary_interleaved"):
        tensors = deinterleave_rotary(tensors, config, lambda *_: True)
        trace.log.keep(settings.sources("rotary_interleaved"), TENSORS, "The rotated rows were reordered instead.")
    _note_padding(settings, config.embeddings.vocab_size)
    state = [Dropped(name, training_state.REASON) for name in iteration.training_state]
    files, left = side_files(folder, {RUN_CONFIG, *(file.partition("/")[0] for file in iteration.files)})
    return Checkpoint(
        origin=Origin(path=str(folder), format=NAME, era=iteration.layout),
        config=config,
        tensors=tensors,
        trace=trace,
        stored=iteration.stored,
        why_no_moments="blockport does not read the optimizer of Megatron-LM",
        dropped=(*state, *copies, *left),
        side_files={name.removeprefix("tokenizer/"): file for name, file in files.items()},  # Bridge puts it there.
        carried=_context_length(settings),
    )


def _note_padding(settings: Settings, rows: int) -> None:
    if (stated := settings.optional("vocab_size", int)) is None or stated < rows:
        settings.log.note(
            f"The vocabulary keeps all its {rows:,} rows, with any padding that Megatron added. "
            f"An edit with {option('vocab_size')} trims it to the tokenizer's size."
        )


def _context_length(settings: Settings) -> dict[str, object]:
    if settings.raw("max_position_embeddings") is None:
        return {}
    settings.log.carry(settings.sources("max_position_embeddings"), "Hugging Face")
    return {HUGGINGFACE_SECTION: {"context_length": settings.count("max_position_embeddings")}}
