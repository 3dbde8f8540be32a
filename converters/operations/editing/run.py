"""`edit` applies an edit, and writes the result by the path that every conversion takes."""

import time
from collections.abc import Iterable, Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.option_names import option
from blockport.converters.core.options import Progress, StrPath
from blockport.converters.core.report import ConversionReport
from blockport.converters.formats.huggingface.carried import Carried
from blockport.converters.formats.huggingface.tokenizer import has_tokenizer, read_vocabulary
from blockport.converters.io.source import Source
from blockport.converters.operations.convert import Edit, read_source, write_checkpoint
from blockport.converters.operations.destination import Destination, Folder
from blockport.converters.operations.editing.check import check_edit
from blockport.converters.operations.editing.edited import apply_edit
from blockport.converters.operations.editing.options import EditOptions
from blockport.converters.operations.models import read_config, with_token_settings
from blockport.converters.operations.supplements import supplement
from blockport.errors import UsageError
from blockport.model.config import ModelConfig

Choices = str | list[str] | Mapping[int, str] | Mapping[str, str]


def edit(
    source: StrPath,
    destination: StrPath,
    *,
    to: str = "blockport",
    drop_blocks: str | Iterable[int] | None = None,
    replace: Choices | None = None,
    select: Choices | None = None,
    vocab_size: int | None = None,
    config: StrPath | Mapping[str, Any] | ModelConfig | None = None,
    derive: bool = True,
    seed: int = 0,
    check: bool = True,
    device: object = "cpu",
    dtype: object = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    code_date: date | str | None = None,
    source_config: StrPath | Mapping[str, Any] | ModelConfig | None = None,
    text_only: bool = False,
    standalone: bool = False,
    checksums: bool = False,
    tokenizer: StrPath | None = None,
    context_length: int | None = None,
    modeling_files: StrPath | None = None,
    progress: Progress | None = None,
) -> ConversionReport:
    """Write a changed model, in bounded memory. The report's `edit` says what became of each block and tensor.

    Blocks are counted from 0 in the source: `drop_blocks="3,7-9"`, `replace={1: "gdn"}`, `select="0-5=kda"`.
    A native `config` states any other change, and takes each tensor from the source where it fits.
    `source_config` describes a source that stores no architecture, as `config` does in `convert`.
    `text_only` takes the language model out of a vision-language model, and edits that.

    The report is never `verified`. Its `edit` check compares the untouched blocks and measures the logits.
    """
    folder = Folder(Path(destination), overwrite)
    document, config_name = (None, "") if config is None else read_config(config, folder)
    options = EditOptions.parse(
        to=to,
        drop_blocks=drop_blocks,
        replace=replace,
        select=select,
        vocab_size=vocab_size,
        config=document,
        derive=derive,
        seed=seed,
        check=check,
        device=None if device is None else str(device),
        dtype=dtype,
        max_shard_size=max_shard_size,
        code_date=code_date,
        source_config=None if source_config is None else read_config(source_config, folder)[0],
        text_only=text_only,
        standalone=standalone,
        context_length=context_length,
    )
    return run_edit(
        source,
        folder,
        options,
        tokenizer=tokenizer,
        modeling_files=modeling_files,
        checksums=checksums,
        config_name=config_name,
        dry_run=dry_run,
        progress=progress,
    )


def run_edit(
    source: StrPath | Source,
    destination: Destination,
    options: EditOptions,
    *,
    tokenizer: StrPath | Source | None = None,
    modeling_files: StrPath | None = None,
    checksums: bool = False,
    config_name: str = "the config",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ConversionReport:
    started = time.monotonic()
    writing = options.writing.model_copy(update={"verify": options.check})
    original = read_source(source, destination, writing)
    edited = apply_edit(original, options, config_name)
    checkpoint = with_token_settings(edited.checkpoint, options.config or {}, config_name)
    checkpoint = supplement(checkpoint, tokenizer, options.context_length, modeling_files)
    if checkpoint.config.embeddings.vocab_size < original.config.embeddings.vocab_size:
        _check_trimmed(checkpoint, own_tokenizer=tokenizer is None)
    return write_checkpoint(
        checkpoint,
        destination,
        writing,
        edit=Edit(edited.summary, options.model_dump(mode="json"), partial(check_edit, original, edited)),
        checksums=checksums,
        dry_run=dry_run,
        progress=progress,
        started=started,
    )


def _check_trimmed(checkpoint: Checkpoint, *, own_tokenizer: bool) -> None:
    """Refuse to cut off a token that the config names, and warn if the tokenizer can still make one that is gone."""
    size = checkpoint.config.embeddings.vocab_size
    for name, value in Carried.of(checkpoint).token_ids.items():
        if (largest := max(value, default=0) if isinstance(value, list) else value or 0) >= size:
            raise UsageError(
                f"A vocabulary of {size:,} would lose the model's {name}, {largest:,}. "
                f"Keep more tokens than that, or give a smaller tokenizer with {option('tokenizer')}."
            )
    files = checkpoint.side_files
    tokens = read_vocabulary(files).size if own_tokenizer and has_tokenizer(files) else None
    if (lost := (tokens or 0) - size) > 0:
        checkpoint.log.warn(
            f"The tokenizer has {lost:,} tokens beyond the new vocabulary, and the model will fail on text with "
            f"any of them. Give a smaller one with {option('tokenizer')}."
        )
