"""`record` has a checkpoint's own code compute the logits that `convert` and `verify` take as a reference."""

import os
import sys
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import ReadOptions, StrPath, dtype_name
from blockport.converters.core.report import RecordingReport
from blockport.converters.formats import native
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.overlap import UNCHANGED, lies_in
from blockport.converters.io.publish import check_destination, publish_file
from blockport.converters.parity.outside.interpreter import run_script, script
from blockport.converters.parity.outside.request import find_interpreter
from blockport.errors import CheckpointError, MissingDependencyError, OutputError, UsageError, require_torch
from blockport.model.config.section import known

if TYPE_CHECKING:
    from blockport.converters.parity.execution.inputs import Tokens

_DTYPES = ("float32", "bfloat16", "float16")
_DEVICES = ("cpu", "cuda")


def record(
    source: StrPath,
    output: StrPath,
    *,
    python: StrPath | None = None,
    device: object = None,
    dtype: object = None,
    overwrite: bool = False,
    code_date: date | str | None = None,
) -> RecordingReport:
    """Run a checkpoint in Fast-LLM or transformers, whichever it belongs to, and write the logits to `output`.

    That code runs in the interpreter `python`, by default this one. It uses a GPU if it finds one.
    """
    interpreter, settings = find_interpreter(sys.executable if python is None else python), _settings(device, dtype)
    checkpoint, file = _read(source, code_date), Path(output)
    tokens = _choose_tokens(checkpoint)
    folder = known(checkpoint.folder)
    if folder.local and lies_in(Path(os.path.realpath(file)), folder.local):
        raise OutputError(f"{file} lies in the checkpoint, {UNCHANGED}. Name a file beside its folder.")
    if file.is_dir():
        raise OutputError(f"{file} is a folder. Name a file, such as {file / 'logits.safetensors'}.")
    size = 4 * tokens.ids.numel() * checkpoint.config.embeddings.vocab_size * checkpoint.config.prediction_heads
    check_destination(file, folder.local, overwrite=overwrite, size=size)

    with run_script(interpreter, folder, {**tokens.for_script, **settings}) as (outcome, recorded):
        if outcome.problem:
            error = CheckpointError if outcome.refused else MissingDependencyError
            raise error(outcome.explain(str(python or interpreter), str(source)))
        publish_file(file, recorded.read_bytes(), overwrite=overwrite)
    about = outcome.model_dump(exclude={"problem", "refused"})
    return RecordingReport(source=checkpoint.origin, output=str(output), inputs=tokens.description, **about)


def recording_script(
    source: StrPath | None = None,
    output: StrPath | None = None,
    *,
    device: object = None,
    dtype: object = None,
    code_date: date | str | None = None,
) -> str:
    """Return the script that `record` runs, for a machine without blockport. The arguments become its defaults.

    With a `source`, it holds the tokens that were chosen for that checkpoint. Without one, it draws random tokens.
    """
    given: dict[str, object] = {"output": None if output is None else os.fspath(output), **_settings(device, dtype)}
    if source is not None:
        checkpoint = _read(source, code_date)
        folder = known(checkpoint.folder).local
        given |= {"checkpoint": folder and str(folder.absolute()), **_choose_tokens(checkpoint).for_script}
    return script(**given)


def _settings(device: object, dtype: object) -> dict[str, str | None]:
    place, precision = None if device is None else str(device), None if dtype is None else dtype_name(dtype)
    if place not in (None, *_DEVICES):
        raise UsageError(f"Invalid device {place!r}. Give cpu or cuda, and choose a GPU with CUDA_VISIBLE_DEVICES.")
    if precision not in (None, *_DTYPES):
        raise UsageError(f"Invalid dtype {precision!r}. Give float32, bfloat16 or float16.")
    return {"device": place, "dtype": precision}


def _read(source: StrPath, code_date: date | str | None) -> Checkpoint:
    checkpoint = read_checkpoint(source, ReadOptions.parse(code_date=code_date))
    if checkpoint.origin.format == native.MODEL_TYPE:
        raise UsageError(
            f"{source} is in the native format, which only blockport runs. Record the checkpoint that it came from."
        )
    if checkpoint.origin.format in ("megatron", "pytorch"):
        raise UsageError(
            f"{source} is a trainer's checkpoint, which neither Fast-LLM nor transformers loads. "
            "Save its logits in that trainer as a reference, or convert it with a judge."
        )
    if checkpoint.origin.format == "state_dict":
        raise UsageError(
            f"{source} is in the format of Fast-LLM 0.1, and recording needs 0.2 or later. "
            "Convert it with a judge, or save its logits yourself as a reference."
        )
    return checkpoint


def _choose_tokens(checkpoint: Checkpoint) -> "Tokens":
    require_torch("Choosing the tokens to record")
    from blockport.converters.parity.execution.inputs import choose_tokens

    return choose_tokens([checkpoint], windows=True, images=True)
