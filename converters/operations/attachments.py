"""Attachments are the side files and carried settings that a loaded model keeps from `load` until `save`."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from blockport.converters.core.checkpoint import Checkpoint, Dropped
from blockport.converters.formats.huggingface.tokenizer import is_tokenizer_file
from blockport.converters.io.source import Source, as_source
from blockport.errors import CheckpointError, OutputError
from blockport.model.attachments import Attachments

MAX_HELD_BYTES = 256 << 20
"""This is several times the largest tokenizer, and it keeps logs and data sets out of memory."""


def read_attachments(carried: Mapping[str, object], side_files: Mapping[str, Source]) -> Attachments:
    """Read the side files into memory, since their folder may be deleted or replaced before the model is saved."""
    files, missing, room = {}, {}, MAX_HELD_BYTES
    for name in sorted(side_files, key=lambda name: (not is_tokenizer_file(name), "/" in name, name)):
        try:
            if (file := side_files[name].file()).size > room:
                missing[name] = f"It was too large to keep in memory with the model. Copy it from {file}."
            else:
                files[name] = file.read(0, file.size)
                room -= file.size
        except CheckpointError as error:
            missing[name] = str(error)
    return Attachments(dict(carried), files, missing)


@contextmanager
def attached(checkpoint: Checkpoint, attachments: Attachments) -> Iterator[Checkpoint]:
    """Give a checkpoint the settings and side files. The files last until the block ends."""
    for name, reason in attachments.missing.items():
        checkpoint.log.warn(f"The output lacks {name}. {reason}")
    dropped = tuple(Dropped(name, reason) for name, reason in attachments.missing.items())
    with tempfile.TemporaryDirectory(prefix="blockport-") as folder:
        paths = {name: Path(folder, str(number)) for number, name in enumerate(sorted(attachments.files))}
        try:
            for name, path in paths.items():
                path.write_bytes(attachments.files[name])
        except OSError as error:
            raise OutputError(
                f"{folder} cannot take the model's side files: {error.strerror or error}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None
        files = {name: as_source(path) for name, path in paths.items()}
        yield checkpoint.replace(carried=dict(attachments.carried), side_files=files, dropped=dropped)
