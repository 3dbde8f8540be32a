"""This module merges an adapter into a checkpoint. It reads headers only, and the sums are made as they are written."""

from collections import ChainMap
from collections.abc import Collection

from blockport.converters.containers.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_tensors
from blockport.converters.core.checkpoint import Adapter, Checkpoint, Dropped, Weights
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.core.table import Table
from blockport.converters.formats import native
from blockport.converters.formats.huggingface.carried import CARRIED_KEY, Carried
from blockport.converters.formats.huggingface.families import READABLE, vision
from blockport.converters.formats.huggingface.lora.config import LoraConfig
from blockport.converters.formats.huggingface.lora.updates import (
    Update,
    apply_update,
    check_saved,
    sort_tensors,
    target_of,
)
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.templates.tensors import HubTable
from blockport.converters.formats.huggingface.weights import equal_values
from blockport.converters.io.source import Source
from blockport.converters.rewrites.common import OUTPUT, WORDS, with_config
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError, UsageError
from blockport.model.config import ModelConfig

_IN_TRANSFORMERS = {WORDS: "embed_tokens.weight", OUTPUT: "lm_head.weight"}
"""In transformers, a native model has these two tensors under other names than in its files."""


def read_adapter(folder: Source) -> tuple[LoraConfig, Weights, Source]:
    """Return an adapter's config, its tensors, and the file that holds them."""
    config, file = _find(folder, [ADAPTER_CONFIG]), _find(folder, ADAPTER_WEIGHTS)
    return LoraConfig.read(config), read_tensors(folder, [file.name]), file


def merge_adapter(base: Checkpoint, folder: Source, label: str) -> Checkpoint:
    """Return the checkpoint that computes what PEFT does with the adapter in this folder."""
    documents = (*base.documents, _find(folder, [ADAPTER_CONFIG]).file())
    lora, stored, file = read_adapter(folder)
    updates, saved = sort_tensors(stored, file)
    table = _best_table(base, updates, saved)
    before = table.export({OUTPUT: base.tensors[WORDS], **base.tensors})
    words, head = _stored_name(table, WORDS), _stored_name(table, OUTPUT)
    checkpoint = _resized(base, saved.get(words), saved.get(head))
    table = table if checkpoint is base else _best_table(checkpoint, updates, saved)
    check_saved(saved, table, file)

    tied, changed = base.config.tied_embedding_weight, dict(saved)
    for name, other in ((words, head), (head, words)) if tied else ():
        # PEFT loads a tensor that is not in `modules_to_save` into the base model, where the two are one.
        if name in saved and (lora.ensure_weight_tying or not lora.copies(name)):
            changed.setdefault(other, saved[name])
    replaced = {name: before[name] for name in changed if not (tied and name == head)}
    adapted = [target_of(update, updates, table, lora, file) for update in updates]
    for update, name in zip(updates, adapted, strict=True):
        changed |= apply_update(update, name, ChainMap(changed, before), table, lora, file)
    if base.origin.format != native.MODEL_TYPE:  # There, a shared block is one module with one adapter.
        _refuse_shared(base.config, table, list(changed), file)
    _warn_of_missing(base, table, lora, adapted)

    restored = table.restore(before | changed, file)
    touched = {piece.name for name in changed for piece in table.links[name].pieces}
    tensors = {name: each if name in touched else base.tensors.get(name, each) for name, each in restored.items()}
    dropped = [Dropped(name, "The adapter replaces it.", tensor) for name, tensor in replaced.items()]
    if tied and (words in adapted or head in adapted or _differ(tensors[WORDS], tensors[OUTPUT], base)):
        base.log.note("The adapter changes the embeddings and the head separately, so they are no longer tied.")
        config = checkpoint.config.replace(tied_embedding_weight=False)
        checkpoint = with_config(checkpoint, config, "The adapter unties the head.")
        dropped = [item for item in dropped if item.name != words or head in saved or not lora.copies(words)]
    elif tied:
        copy = tensors.pop(OUTPUT)
        dropped += [Dropped(f"adapter:{head}", "A copy of the tied embeddings.", copy)] * (
            words in saved and head in saved
        )
    base.log.note(
        f"Merged the LoRA adapter of {label} into {len(adapted)} tensors. The sums are float32 unless "
        f"{option('dtype')} names another type." + (f" It replaces {some(saved)} whole." if saved else "")
    )
    return checkpoint.replace(
        tensors=tensors,
        stored={**base.stored, **{f"adapter:{name}": tensor for name, tensor in stored.items()}},
        dropped=(*base.dropped, *dropped),
        documents=documents,
        adapter=Adapter(label, folder, base.stored),
    )


def _differ(words: LazyTensor, head: LazyTensor, base: Checkpoint) -> bool:
    """Values that are not at hand, as when a model on the Hub is inspected, are taken to be equal."""
    return not (base.folder and base.folder.headers_only) and not equal_values(words, head)


def _find(folder: Source, names: Collection[str]) -> Source:
    present = folder.names()
    if found := next((name for name in names if name in present), None):
        return folder / found
    raise CheckpointError(
        f"{folder}: expected a PEFT adapter's {' or '.join(names)}, found none. An adapter is the two files that "
        f"PEFT's `save_pretrained` writes. Add the missing one or, to do without the adapter, move the other away."
    )


def _best_table(checkpoint: Checkpoint, updates: list[Update], saved: Weights) -> Table:
    """Choose the names that the adapter uses. They are those of the model in memory, which its files may not have."""
    config = checkpoint.config.replace(tied_embedding_weight=False)
    if checkpoint.origin.format == native.MODEL_TYPE:
        table = Table(config)
        for name in table.shapes:
            table.add(_IN_TRANSFORMERS.get(name, name), name)
        return table
    if checkpoint.origin.format != CARRIED_KEY:
        raise UsageError(
            f"{checkpoint.origin.path} is in the {checkpoint.origin.format} format, but an adapter names the modules "
            "of a model in transformers. Convert it to the Hugging Face type that the adapter was trained on, and "
            f"give {option('adapter')} to a conversion of that output."
        )

    def known(table: Table) -> int:
        modules = {name.rpartition(".")[0] for name in table.links}
        return sum(update.module in modules for update in updates) + len(saved.keys() & table.links.keys())

    tables = (HubTable(config, names) for names in _family(checkpoint).spellings)
    return max((table for table in tables if not table.unlinked()), key=known)


def _family(checkpoint: Checkpoint) -> Family:
    """An adapter names the modules of a whole vision-language model, even if only its language model was read."""
    if (era := checkpoint.origin.era) in READABLE:
        return READABLE[era]
    if era == vision.APRIEL2.name:
        return vision.WHOLE_APRIEL2
    return vision.wrapped(vision.LLAVA, READABLE[str(Carried.of(checkpoint).model_type)])[0]


def _stored_name(table: Table, native_name: str) -> str:
    return next(name for name, link in table.links.items() if link.pieces[0].name == native_name)


def _resized(checkpoint: Checkpoint, words: LazyTensor | None, head: LazyTensor | None) -> Checkpoint:
    """Follow a vocabulary that was resized for training. PEFT then saves both the embeddings and the head."""
    config = checkpoint.config
    if not words or not head or words.shape != head.shape or words.shape[1:] != (config.hidden_size,) or not words.size:
        return checkpoint
    size, before = words.shape[0], config.embeddings.vocab_size
    if size == before:
        return checkpoint
    checkpoint.log.warn(
        f"The adapter brings a vocabulary of {size:,} tokens, where the model has {before:,}. "
        f"Name the tokenizer that it was trained with in {option('tokenizer')}, unless the model's folder has that one."
    )
    config = config.replace(embeddings=config.embeddings.replace(vocab_size=size))
    return with_config(checkpoint, config, "The adapter resizes the vocabulary.")


def _refuse_shared(config: ModelConfig, table: Table, changed: list[str], file: Source) -> None:
    """PEFT adapts each use of a shared block separately, which one stored copy cannot express."""
    shared = tuple(
        f"{use.first}.input_block.body." if use.owner == use.path else f"{use.owner}."
        for use in config.uses()
        if use.borrows_body or use.owner != use.path
    )
    if names := [name for name in changed if table.links[name].pieces[0].name.startswith(shared)]:
        raise CheckpointError(
            f"{file}: the adapter changes {some(names)}, which several layers share, so it cannot be merged. "
            "Convert the model without it."
        )


def _warn_of_missing(checkpoint: Checkpoint, table: Table, lora: LoraConfig, adapted: list[str]) -> None:
    if isinstance(lora.target_modules, list):
        matrices = {name for name, link in table.links.items() if len(link.shape) == 2 and name.endswith(".weight")}
        modules = sorted(name.removesuffix(".weight") for name in matrices - set(adapted))
        if missing := [module for module in modules if ".experts." not in module and lora.adapts_module(module)]:
            checkpoint.log.warn(f"The adapter targets {some(missing)}, but has no factors there. Nothing was added.")
