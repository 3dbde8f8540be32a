"""This module links Megatron's tensors to the native ones.

Both layouts are first brought to one spelling, in which every layer, expert and part of a fused matrix has a name of
its own. Each name then has a list of shards: one in `torch_dist`, and one for each rank in the legacy layout.
"""

import re
from dataclasses import dataclass, replace
from itertools import accumulate

from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.table import Piece, Table
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.tensors.lazy import LazyTensor, concatenate, side_by_side
from blockport.errors import CheckpointError
from blockport.model.config import (
    AttentionConfig,
    GatedDeltaNetConfig,
    LatentAttentionConfig,
    ModelConfig,
    MoEConfig,
    SSDConfig,
)
from blockport.model.config.initialization import Shape
from blockport.model.config.mlp import FeedForwardConfig
from blockport.model.config.section import known

WORDS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
LAYERS, EXPERTS = "decoder.layers.", "mlp.experts.experts."
_MOST_GROUPS = 1 << 16


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    tensor: LazyTensor
    rank: int = 0
    """This is its tensor-parallel rank."""


# Transformer Engine folds a norm into the next projection, and Megatron's own layers do not.
_RESPELLED = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        r"(?<=[0-9]\.)(\w+\.(linear_qkv|in_proj|linear_\w+_down_proj)\.layer_norm_|norm\.)": "input_layernorm.",
        r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
        r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
        r"conv1d_(weight|bias)": r"conv1d.\1",
        r"^decoder\.final_norm\.": "decoder.final_layernorm.",
    }.items()
]


class MegatronTable(Table):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.fused: dict[str, list[str]] = {}
        """Each rank keeps its own rows of these parts in one matrix."""
        self.add(WORDS, "embeddings.word_embeddings_weight")
        self.add("embedding.position_embeddings.weight", "embeddings.position_embeddings_weight")
        for use in config.uses():
            stored, native = f"{LAYERS}{use.index}.", f"{use.path}."
            self.add_below(f"{stored}input_layernorm", f"{native}norm_1")
            self.add_below(f"{stored}pre_mlp_layernorm", f"{native}norm_2")
            match use.config.mixer:
                case AttentionConfig() as mixer:
                    self._attention(f"{stored}self_attention.", f"{native}mixer.", mixer)
                case LatentAttentionConfig() as mixer:
                    self._latent_attention(f"{stored}self_attention.", f"{native}mixer.", mixer)
                case GatedDeltaNetConfig() as mixer:
                    self._gated_delta_net(f"{stored}self_attention.", f"{native}mixer.", mixer)
                case SSDConfig() as mixer:
                    self._ssd(f"{stored}mixer.", f"{native}mixer.", mixer)
            for prefix, mlp in use.config.mlp.leaves().items() if use.config.mlp else ():
                self._mlp(stored, f"{native}mlp.{prefix}", mlp, shared=prefix == "dense.")
        self.add_below("decoder.final_layernorm", "head.final_norm")
        self.add(OUTPUT, "head.output_weights")

    def _modules(self, stored: str, native: str, **names: str) -> None:
        for name, native_name in names.items():
            self.add_below(stored + name, native + native_name)

    def _parts(self, stored: str, native: str, **rows: int) -> None:
        """Link consecutive runs of a native tensor's rows to the named parts of a fused one."""
        for (part, count), start in zip(rows.items(), accumulate(rows.values(), initial=0), strict=False):
            self.add(name := f"{stored}.{part}", replace(self.whole(native), start=start, rows=count))
            self.links[name] = replace(self.links[name], shape=(count, *self.shapes[native][1:]))
            self.fused.setdefault(stored, []).append(name)

    def _attention(self, stored: str, native: str, mixer: AttentionConfig) -> None:
        self._modules(stored, native, linear_proj="dense", q_layernorm="query_norm", k_layernorm="key_norm")
        groups = known(mixer.head_groups)
        for end in ("weight", "bias"):
            names = (f"{native}{layer}.{end}" for layer in ("query", "output_gate", "key", "value"))
            if wholes := [self.whole(name) for name in names if name in self.shapes]:
                pieces = (whole.part(group, groups) for group in range(groups) for whole in wholes)
                self.add(f"{stored}linear_qkv.{end}", *pieces)

    def _latent_attention(self, stored: str, native: str, mixer: LatentAttentionConfig) -> None:
        self.add_below(stored + ("linear_q_up_proj" if mixer.query_rank else "linear_q_proj"), f"{native}query")
        self._modules(stored, native, linear_q_down_proj="query_down", q_layernorm="query_norm", linear_proj="dense")
        self._modules(stored, native, linear_kv_down_proj="key_value_down", linear_kv_up_proj="key_value")
        self._modules(stored, native, kv_layernorm="key_value_norm")

    def _gated_delta_net(self, stored: str, native: str, mixer: GatedDeltaNetConfig) -> None:
        convolved, heads = {"query": mixer.keys, "key": mixer.keys, "value": mixer.values}, mixer.value_heads
        self._parts(f"{stored}in_proj.weight", f"{native}in_proj_qkvz.weight", **convolved, z=mixer.values)
        self._parts(f"{stored}in_proj.weight", f"{native}in_proj_ba.weight", beta=heads, alpha=heads)
        self._parts(f"{stored}conv1d.weight", f"{native}convolution.weight", **convolved)
        self._modules(stored, native, out_norm="norm", out_proj="out_proj")
        for name in ("dt_bias", "A_log"):
            self.add(stored + name, native + name)

    def _ssd(self, stored: str, native: str, mixer: SSDConfig) -> None:
        rows = {part: mixer.input_parts[part.lower()] for part in ("z", "x", "B", "C", "dt")}
        for part, count in rows.items():
            self._parts(f"{stored}in_proj.weight", f"{native}in_proj.{part.lower()}.weight", **{part: count})
        for end in ("weight", "bias"):
            self._parts(f"{stored}conv1d.{end}", f"{native}convolution.{end}", x=rows["x"], B=rows["B"], C=rows["C"])
        self._modules(stored, native, norm="norm", out_proj="out_proj")
        for name in ("dt_bias", "A_log", "D"):
            self.add(stored + name, native + name)

    def _mlp(self, layer: str, native: str, mlp: FeedForwardConfig, *, shared: bool) -> None:
        places = [f"{layer}mlp.shared_experts." if shared else f"{layer}mlp."]
        self.add(f"{places[0]}gate_weight", f"{native}output_gate.weight")
        if isinstance(mlp, MoEConfig):
            self._modules(places[0], native, router="router", fc1_latent_proj="latent_in", fc2_latent_proj="latent_out")
            self.add(f"{places[0]}router.expert_bias", f"{native}router_selection_bias")
            places = [f"{layer}{EXPERTS}{expert}." for expert in range(mlp.experts)]
        for number, end in ((1, "weight"), (1, "bias"), (2, "weight"), (2, "bias")):
            for index, place in enumerate(places if (name := f"{native}layer_{number}.{end}") in self.shapes else ()):
                piece = self.whole(name).part(index, len(places))
                self._layer(f"{place}linear_fc{number}.{end}", piece, gated=mlp.gated and number == 1)

    def _layer(self, stored: str, piece: Piece, *, gated: bool) -> None:
        if not gated:
            self.add(stored, piece)
            return
        self.fused[stored] = [f"{stored}_w", f"{stored}_v"]
        for half, name in enumerate(self.fused[stored]):
            self.add(name, piece.part(half, 2))


def restore(config: ModelConfig, shards: list[Shard], where: object, *, by_rank: bool) -> tuple[Weights, list[Dropped]]:
    """Return the native tensors, and the copies that were not needed. `by_rank` says that the layout is legacy."""
    _require_plausible(config, len(shards), where)
    table = MegatronTable(config)
    found: dict[str, list[Shard]] = {}
    for shard in shards:
        name = shard.name
        for pattern, plain in _RESPELLED:
            name = pattern.sub(plain, name)
        # Early torch_dist saves joined the ranks' Mamba matrices end to end, which must not pass for one matrix.
        parts = table.fused.get(name) if by_rank or "linear_fc1" in name else None
        for part, tensor in _cut(table, parts, shard, where) if parts else [(name, shard.tensor)]:
            found.setdefault(part, []).append(replace(shard, tensor=tensor))
    spare = found.pop(OUTPUT, []) if by_rank and config.tied_embedding_weight else []
    joined = {}
    for name, each in found.items():
        if not by_rank and len(each) > 1:
            raise CheckpointError(f"{where}: expected {name} once, found it as {each[1].name} too. {ONE_SAVE}")
        joined[name], copies = _join(each, table.links[name].shape if name in table.links else ())
        spare += copies
    reason = "A copy of a tensor that another rank holds too."
    dropped = [Dropped((*each.tensor.sources(), each.name)[0], reason, each.tensor) for each in spare]
    return table.restore(joined, where), dropped


def _require_plausible(config: ModelConfig, shards: int, where: object) -> None:
    """Refuse settings whose table would be vast, before it is built. It has links for each expert and query group."""
    parts = 0
    for block in (use.config for use in config.uses()):
        parts += known(block.mixer.head_groups) if isinstance(block.mixer, AttentionConfig) else 0
        mlps = block.mlp.leaves().values() if block.mlp else ()
        parts += sum(mlp.experts for mlp in mlps if isinstance(mlp, MoEConfig))
    if parts > shards + _MOST_GROUPS:
        raise CheckpointError(
            f"{where}: expected the tensors of {parts:,} experts and query groups, found far fewer. {ONE_SAVE}"
        )


def _cut(table: MegatronTable, parts: list[str], shard: Shard, where: object) -> list[tuple[str, LazyTensor]]:
    sizes, rows = [table.links[part].shape[0] for part in parts], (*shard.tensor.shape, 0)[0]
    ranks = sum(sizes) // rows if rows else 0
    if not ranks or ranks * rows != sum(sizes) or any(size % ranks for size in sizes):
        raise CheckpointError(
            f"{where}: expected {shard.name} with {sum(sizes):,} rows or a rank's share, found {rows:,}. {ONE_SAVE}"
        )
    return list(zip(parts, shard.tensor.split([size // ranks for size in sizes]), strict=True))


def _join(shards: list[Shard], shape: Shape) -> tuple[LazyTensor, list[Shard]]:
    """Join the ranks' shards along the axis on which they are short, and return the remaining copies too.

    Experts may be split over fewer ranks than the rest. Shards that do not add up are left for the table to refuse.
    """
    first = shards[0].tensor
    short = [axis for axis, (found, whole) in enumerate(zip(first.shape, shape, strict=False)) if 0 < found < whole]
    fit = short == [0] or (short == [1] and len(first.shape) == 2)
    count = shape[short[0]] // first.shape[short[0]] if fit else 1
    chosen: dict[int, Shard] = {}
    for shard in shards:
        chosen.setdefault(shard.rank % count, shard)
    parts = [chosen[rank].tensor for rank in sorted(chosen) if chosen[rank].tensor.shape == first.shape]
    copies = [shard for shard in shards if shard is not chosen[shard.rank % count]]
    return first if len(parts) == 1 else side_by_side(parts) if short == [1] else concatenate(parts), copies
