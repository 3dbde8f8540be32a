"""This module reads a Hugging Face folder's weights, and allows for the ways they depart from a family's table."""

import re

from blockport.converters.containers.folder import INDEX_FILE, SINGLE_FILE, TORCH_FILE, TORCH_INDEX, read_hub_layout
from blockport.converters.containers.foreign import known_form
from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.display import some
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.table import require_tensors
from blockport.converters.formats.huggingface.templates.family import Family, Restored
from blockport.converters.formats.huggingface.templates.tensors import HubTable, Names
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.io.source import Source
from blockport.converters.tensors.dtypes import common_type
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError
from blockport.model.config import ModelConfig

_BUFFERS = re.compile(
    r"(^|\.)(\w*inv_freq|_?(cos|sin)(_k)?_cached|cos_sin_cache|freqs_(cis|cos|sin)|position_ids|causal_mask|embed_scale"
    r"|mup_vector|masked_bias|h\.\d+\.attn\.bias|_extra_state)$"
)
"""These are tables for rotary embeddings, masks, positions, constant factors, and Transformer Engine's bookkeeping."""
_COMPARED_BYTES = 8 << 20


def read_weights(folder: Source, names: list[str]) -> tuple[Weights, list[str], dict[str, str]]:
    """Return the tensors, their files and the header's metadata. As in transformers, safetensors come first."""
    for single, index in ((SINGLE_FILE, INDEX_FILE), (TORCH_FILE, TORCH_INDEX)):
        if single in names or index in names:
            contents, used = read_hub_layout(folder, single)
            return contents.tensors, used, contents.metadata
    advice = known_form(names) or "Copy the model's weights into this folder, with their index if they are sharded."
    raise CheckpointError(f"{folder}: expected {SINGLE_FILE}, {TORCH_FILE} or an index of shards, found none. {advice}")


def restore(family: Family, config: ModelConfig, stored: Weights, log: ConversionLog, where: Source) -> Restored:
    buffers = [name for name in stored if _BUFFERS.search(name) or _is_weightless_norm(family, name)]
    dropped = [Dropped(name, "A buffer that the model computes.", stored[name]) for name in buffers]
    if buffers:
        log.note(f"Left out {some(buffers)}, which the model computes from its config.")
    prefixes = family.skipped_heads(stored)
    if heads := [name for name in stored if name.startswith(prefixes)]:
        dropped += [
            Dropped(name, "An extra prediction head, which transformers skips.", stored[name]) for name in heads
        ]
        log.warn(
            f"Left out {len(heads)} trained `{prefixes[0]}` tensors of extra prediction heads, as transformers does."
        )
    left_out = {item.name for item in dropped}
    kept = {name: tensor for name, tensor in stored.items() if name not in left_out}

    merged = family.merge_copies(config, kept, lambda *pair: where.headers_only or equal_values(*pair), log)
    config, usual = merged.config, merged.as_transformers_reads
    dropped += merged.dropped

    names, table, tensors = _best_spelling(family, config, merged.tensors)
    if names.words not in tensors and (singular := names.words.replace("embeddings.", "embedding.")) in tensors:
        tensors[names.words], usual = tensors.pop(singular), False
        log.note(f"{singular} was read as {names.words}, which transformers would have left random.")
    if config.tied_embedding_weight and not family.ties and not {names.words, names.output} <= tensors.keys():
        usual = False
        log.note("The head was read as tied, as the config says. transformers does not tie it in this type.")
    if config.tied_embedding_weight and names.output in tensors:
        head = tensors[names.output]
        require_tensors({names.output: head}, {names.output: table.links[names.words].shape}, where)
        if names.words not in tensors:
            tensors[names.words] = tensors.pop(names.output)
        elif where.headers_only or equal_values(head, tensors[names.words]):
            dropped.append(Dropped(names.output, "A copy of the tied embeddings.", tensors.pop(names.output)))
        else:
            log.warn(
                f"The config ties the head, but {names.output} differs from the embeddings. It is kept as an untied "
                "head, as in transformers 5; version 4 would discard it."
            )
            config = config.replace(tied_embedding_weight=False)
            table = HubTable(config, names)
    empty = [name for name, shape in table.empty.items() if name in tensors and tensors[name].shape == shape]
    dropped += [Dropped(name, "A shared expert of width 0.", tensors.pop(name)) for name in empty]
    usual = usual and len(empty) == len(table.empty)
    if unplaced := table.unlinked():
        raise CheckpointError(
            f"{where}: expected a model that {family.name} can store, found one with {unplaced[0]}. {ONE_SAVE}"
        )
    return Restored(config, table.restore(tensors, where), tuple(dropped), usual, names.label)


def _is_weightless_norm(family: Family, name: str) -> bool:
    """Falcon-Mamba has buffers of ones under the names that Jamba gives to trained weights."""
    return family.name == "falcon_mamba" and bool(re.search(r"\.(b|c|dt)_layernorm\.weight$|\.(b_c|dt)_rms$", name))


def _best_spelling(family: Family, config: ModelConfig, stored: Weights) -> tuple[Names, HubTable, Weights]:
    """Choose the family's set of tensor names that is nearest to the stored one, so that an error names few."""
    tried = []
    for names in family.spellings:
        table, tensors = HubTable(config, names), dict(stored)
        if names.words.removeprefix(names.root) in stored and not any(name.startswith(names.root) for name in stored):
            # The model was saved without its head, as the published GPT-2 was.
            tensors = {name if name == names.output else names.root + name: each for name, each in stored.items()}
        misshapen = sum(name in tensors and tensors[name].shape != link.shape for name, link in table.links.items())
        tried.append((len(table.links.keys() ^ tensors.keys()) + misshapen, names, table, tensors))
        if not tried[-1][0]:
            break
    return min(tried, key=lambda entry: entry[0])[1:]


def equal_values(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape:
        return False
    places = [[(each.file, each.offset, each.length) for each in tensor.extents()] for tensor in (first, second)]
    if places[0] and places[0] == places[1] and type(first.node) is type(second.node):
        return True
    from blockport.converters.tensors.evaluate import Evaluator

    dtype, rows = common_type({first.dtype, second.dtype}), first.shape[0]
    step = max(_COMPARED_BYTES * rows // first.nbytes, 1)
    with Evaluator() as evaluator:
        for start in range(0, rows, step):
            a, b = (evaluator.bits(each.rows(start, min(step, rows - start)).cast(dtype)) for each in (first, second))
            if (a != b).any():
                return False
    return True
