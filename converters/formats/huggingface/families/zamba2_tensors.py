"""Zamba2 keeps the adapters of all a shared transformer's uses inside it, and may store it under any of its layers.

transformers 5 shares these transformers only if `tie_word_embeddings` is set. Otherwise each layer has a copy, which
training changes separately.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.huggingface.templates.family import Restored
from blockport.converters.formats.huggingface.templates.parts import QKV
from blockport.converters.formats.huggingface.templates.tensors import ATTENTION, SSD, HubTable, Names, under
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import ModelConfig
from blockport.model.config.model import BlockUse

_BODY = {
    "input_layernorm": "norm_1",
    **{f"self_attn.{stored}": f"mixer.{native}" for stored, native in ATTENTION.items()},
    "pre_ff_layernorm": "norm_2",
    "feed_forward.gate_up_proj": "mlp.layer_1",
    "feed_forward.down_proj": "mlp.layer_2",
}
_ADAPTERS = {"feed_forward.gate_up_proj": "layer_1", **{f"self_attn.linear_{name[0]}": name for name in QKV}}
_LAYER = re.compile(r"(?<=layers\.)\d{1,9}(?=\.shared_transformer\.)")
_TURN = re.compile(r"(?<=_adapter_list\.)\d{1,9}(?=\.)")


def hybrids(config: ModelConfig) -> list[BlockUse]:
    return [use for use in config.uses() if use.config.input_block]


def _link_blocks(table: HubTable, config: ModelConfig, layers: str, *, copies: bool) -> None:
    """Link each shared transformer under its first layer or, with `copies` and an untied head, under every one."""
    uses = hybrids(config)
    for use in config.uses():
        stored = f"{layers}.{use.index}."
        if use.config.input_block is None:
            table.add_block(stored, f"{use.path}.", use.config)
            continue
        table.add_block(f"{stored}mamba_decoder.", f"{use.path}.", use.config)
        table.add_below(f"{stored}linear", f"{use.path}.input_block.out_proj")
        if use.path != use.first and (config.tied_embedding_weight or not copies):
            continue
        for theirs, ours in _BODY.items():
            table.add_below(f"{stored}shared_transformer.{theirs}", f"{use.first}.input_block.body.{ours}")
        for turn, peer in enumerate(uses):
            for theirs, ours in _ADAPTERS.items() if peer.name == use.name else ():
                adapter = f"{stored}shared_transformer.{theirs}_adapter_list.{turn}"
                table.add_below(f"{adapter}.0", f"{peer.path}.input_block.adapters.{ours}.down")
                table.add_below(f"{adapter}.1", f"{peer.path}.input_block.adapters.{ours}.up")


SPELLINGS = tuple(
    Names({"ssd": under("mamba", SSD)}, final_norm="final_layernorm", link_blocks=partial(_link_blocks, copies=copies))
    for copies in (True, False)
)


def merge_copies(
    config: ModelConfig, stored: Weights, same: Callable[[LazyTensor, LazyTensor], bool], log: ConversionLog
) -> Restored:
    """Keep one of each shared tensor, under its first layer. If copies differ, give every layer its own transformer."""
    uses = hybrids(config)
    peers = {use.index: [each.index for each in uses if each.name == use.name] for use in uses}
    copies: dict[str, dict[int, str]] = defaultdict(dict)
    tensors = {}
    for name, tensor in stored.items():
        if (found := _LAYER.search(name)) and (layer := int(found[0])) in peers:
            copies[_LAYER.sub(str(peers[layer][0]), name)][layer] = name
        else:
            tensors[name] = tensor
    groups = [list(names.values()) for names in copies.values()]
    if shared := all(same(stored[first], stored[other]) for first, *others in groups for other in others):
        chosen = {usual: names[min(names)] for usual, names in copies.items()}
    else:
        log.warn(
            "The stored copies of a shared transformer differ, so each hybrid layer keeps its own, as in "
            "transformers 5. Version 4 would use one of them for all."
        )
        chosen, config = _own_copies(copies, peers), _unshared(config)
    reason = "A copy of a shared tensor." if shared else "An adapter for another layer, which this copy never runs."
    used = set(chosen.values())
    dropped = tuple(Dropped(name, reason, stored[name]) for group in groups for name in group if name not in used)
    complete = config.tied_embedding_weight or all(len(names) == len(peers[min(names)]) for names in copies.values())
    if not complete:
        log.note("The transformers were read as shared. Without tie_word_embeddings, transformers 5 would not.")
    return Restored(config, tensors | {usual: stored[name] for usual, name in chosen.items()}, dropped, complete)


def _own_copies(copies: dict[str, dict[int, str]], peers: dict[int, list[int]]) -> dict[str, str]:
    """Choose for each layer the stored tensors that it runs: its own if it has them, or else those of a peer."""
    turns = {layer: str(turn) for turn, layer in enumerate(peers)}
    return {
        _LAYER.sub(str(layer), usual): names.get(layer, names[min(names)])
        for usual, names in copies.items()
        for layer in peers[min(names)]
        if _TURN.findall(usual) in ([], [turns[layer]])
    }


def _unshared(config: ModelConfig) -> ModelConfig:
    names = {use.index: f"hybrid_{turn}" for turn, use in enumerate(hybrids(config))}
    blocks = [(names.get(use.index, use.name), use.config) for use in config.uses()]
    return config.replace(blocks=dict(blocks), block_pattern=[name for name, _ in blocks])
