"""This module describes the tensors of a Hugging Face folder as arrangements of the native ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.table import Piece, Table
from blockport.converters.rewrites.common import WORDS
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import BlockConfig, ModelConfig, MoEConfig, ParallelMixerConfig, VisionEncoderConfig
from blockport.model.config.vision import CHANNELS, ENCODER


@dataclass(frozen=True)
class Half:
    """This picks half of the rows of a gated layer: 0 for the gate, and 1 for the up projection."""

    name: str
    index: int


@dataclass(frozen=True)
class Rows:
    """This picks a run of entries along the first axis of a native tensor."""

    name: str
    start: int
    count: int
    shape: tuple[int, ...] | None = None
    """The stored tensor has this shape, if it has axes of size 1 that the native one lacks."""


Part = str | Half | Rows
Module = Mapping[str, Part | tuple[Part, ...]]
"""This maps stored names, where `{e}` counts experts, to native parts. A layer stands for its weight and bias."""

GATE, UP = Half("layer_1", 0), Half("layer_1", 1)
ATTENTION: Module = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "dense",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
}
GLU: Module = {"gate_proj": GATE, "up_proj": UP, "down_proj": "layer_2"}
UNGATED: Module = {"up_proj": "layer_1", "down_proj": "layer_2"}
STACKED: Module = {"experts.gate_up_proj": "layer_1.weight", "experts.down_proj": "layer_2.weight"}


def same(*names: str) -> Module:
    return {name: name for name in names}


def under(prefix: str, module: Module) -> Module:
    return {f"{prefix}.{name}": parts for name, parts in module.items()}


def under_mtp(_: Collection[str]) -> tuple[str, ...]:
    """Most types with extra prediction heads store them under this prefix."""
    return ("mtp.",)


def runs(name: str, *sizes: int) -> list[Rows]:
    """Cut a native layer into consecutive runs of rows."""
    return [Rows(name, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def by_head(heads: int, parts: Sequence[Rows]) -> tuple[Rows, ...]:
    """Interleave these parts: the first head's rows of each, then the second head's, and so on."""
    return tuple(
        Rows(part.name, part.start + head * part.count // heads, part.count // heads)
        for head in range(heads)
        for part in parts
    )


def ssm(*inputs: str) -> Module:
    """Describe any state-space mixer, given the order of the rows of its input projection."""
    return {
        "in_proj": tuple(f"in_proj.{part}" for part in inputs),
        "conv1d": "convolution",
        **same("x_proj", "dt_in_proj", "dt_proj", "dt_bias", "A_log", "D", "norm", "out_proj"),
    }


MAMBA_1 = ssm("x", "z")
SSD = ssm("z", "x", "b", "c", "dt")


@dataclass(frozen=True)
class Names:
    """This is one spelling of a family's tensors. The defaults are Llama's."""

    modules: Mapping[str, Module | Callable[[Any], Module]]
    """The key is the native type of a mixer or an MLP, or `ungated` or `shared` if such an MLP has other names. Where
    the arrangement depends on sizes, the value is a function of the native section."""
    root: str = "model."
    embeddings: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    """These norms are on the outputs of the mixer and the MLP, in a block that has such norms."""
    others: Mapping[str, str] = field(default_factory=dict)
    """These are further tensors below the root."""
    in_blocks: Mapping[str, str] = field(default_factory=dict)
    """These are further tensors of each block."""
    transposed: bool = False
    """If set, the matrices of blocks are [in, out]."""
    empty_shared_expert: str | None = None
    """A mixture without a shared expert stores a gated MLP of width 0 under this name."""
    label: str | None = None
    """A model that was read with a labelled spelling gets it back in an export, instead of the family's first."""
    link_blocks: Callable[["HubTable", ModelConfig, str], None] | None = None
    """If layers hold each other's tensors, this links them all. It is given the prefix of their names."""
    encoder: "EncoderNames | None" = None

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def with_modules(self, **modules: Module | Callable[[Any], Module]) -> Self:
        return replace(self, modules={**self.modules, **modules})

    def module(self, kind: str, section: object) -> Module:
        module = self.modules.get(kind, {})
        return module(section) if callable(module) else module

    @property
    def words(self) -> str:
        return f"{self.root}{self.embeddings}.weight"

    @property
    def output(self) -> str:
        return f"{self.head}.weight"


@dataclass(frozen=True)
class EncoderNames:
    """These are the whole names of a vision encoder's modules."""

    patches: str
    """This convolution embeds the patches."""
    layers: str
    block: Names
    """Only its names within a block count."""
    others: Mapping[str, str]


class HubTable(Table):
    def __init__(self, config: ModelConfig, names: Names) -> None:
        super().__init__(config)
        self._names = names
        self._whole: set[str] = set()
        self._hidden_size = config.hidden_size
        self.empty: dict[str, tuple[int, int]] = {}
        """These are the shapes of the stored tensors that hold no values."""
        root, depth = names.root, len(config.layout)
        self.add(names.words, WORDS)
        for stored, native in names.others.items():
            self.add(root + stored, native)
        if names.link_blocks:
            names.link_blocks(self, config, root + names.layers)
        for use in () if names.link_blocks else config.uses():
            place = f"{names.layers}.{use.index}" if use.index < depth else f"mtp_heads.{use.index - depth}"
            self.add_block(f"{root}{place}.", f"{use.path}.", use.config)
        for index, path in enumerate(config.head_paths()):
            self.add_below(root + names.final_norm.format(head=index), f"{path}.final_norm")
        self.add(names.output, "head.output_weights")
        if names.encoder and config.vision_encoder:
            self._add_encoder(names.encoder, config.vision_encoder)

    def _add_encoder(self, names: EncoderNames, vision: VisionEncoderConfig) -> None:
        self.add(patches := f"{names.patches}.weight", f"{ENCODER}.embeddings.patch_embeddings.weight")
        shape = (vision.hidden_size, CHANNELS, vision.embeddings.patch_height, vision.embeddings.patch_width)
        self.links[patches] = replace(self.links[patches], shape=shape)
        for use in vision.uses():
            self.add_block(f"{names.layers}.{use.index}.", f"{use.path}.", use.config, names.block)
        for stored, native in names.others.items():
            self.add_below(stored, f"{ENCODER}.{native}")

    def export(self, tensors: Mapping[str, LazyTensor]) -> Weights:
        dtype = tensors[WORDS].dtype
        return super().export(tensors) | {name: LazyTensor.stored(shape, dtype) for name, shape in self.empty.items()}

    def add_block(self, stored: str, native: str, block: BlockConfig, names: Names | None = None) -> None:
        names = names or self._names
        norms = ("norm_1", "norm_2", "post_mixer_norm", "post_mlp_norm")
        for name, norm in zip((*names.norms, *names.post_norms), norms, strict=True):
            self.add_below(stored + name, native + norm)
        for name, tensor in names.in_blocks.items():
            self.add(stored + name, native + tensor)
        for prefix, mixer in block.mixer.leaves().items() if block.mixer else ():
            module = names.module(getattr(mixer, "type", ""), mixer)
            if not isinstance(block.mixer, ParallelMixerConfig):
                module = {name.replace(".", f".{prefix}", 1): parts for name, parts in module.items()}
            self._module(stored, f"{native}mixer.{prefix}", module, 1)
        if names.empty_shared_expert and isinstance(block.mlp, MoEConfig):
            for name in GLU:
                shape = (self._hidden_size, 0) if name == "down_proj" else (0, self._hidden_size)
                self.empty[f"{stored}{names.empty_shared_expert}.{name}.weight"] = shape
        for prefix, mlp in block.mlp.leaves().items() if block.mlp else ():
            if isinstance(mlp, MoEConfig):
                self._module(stored, f"{native}mlp.{prefix}", names.module("moe", mlp), mlp.experts)
            else:
                kind = "shared" if prefix else "mlp" if mlp.gated else "ungated"
                self._module(stored, f"{native}mlp.{prefix}", names.module(kind, mlp) or names.module("mlp", mlp), 1)

    def _module(self, stored: str, native: str, module: Module, experts: int) -> None:
        for name, entry in module.items():
            parts = entry if isinstance(entry, tuple) else (entry,)
            count = experts if "{e}" in name else 1
            for suffix in ("", ".weight", ".bias"):
                paths = [native + (part if isinstance(part, str) else part.name) + suffix for part in parts]
                # A part's own name is for when the fused layer lacks it, as with the discrete mixer's `z_bias`.
                if any(path not in self.shapes or path in self._whole for path in paths):
                    continue
                for expert in range(count):
                    rows = [
                        self._rows(path, part, expert, name, count) for path, part in zip(paths, parts, strict=True)
                    ]
                    transposed = self._names.transposed and suffix == ".weight"
                    self.add(stored + name.replace("{e}", str(expert)) + suffix, *rows, transposed=transposed)
                if isinstance(first := parts[0], Rows):
                    link = self.links[stored + name + suffix]
                    shape = first.shape or (link.shape[0], *self.shapes[paths[0]][1:])
                    self.links[link.stored] = replace(link, shape=shape)
                self._whole.update(path for path, part in zip(paths, parts, strict=True) if isinstance(part, str))

    def _rows(self, path: str, part: Part, expert: int, name: str, count: int) -> str | Piece:
        if isinstance(part, Rows):
            return replace(self.whole(path), start=part.start, rows=part.count)
        if isinstance(part, Half):
            return self.whole(path).part(expert, count).part(part.index, 2)
        return self.whole(path).part(expert, count) if "{e}" in name else path
