"""These revisions of Fast-LLM order flat shards differently, often under identical metadata.

A shard is sorted by whether each parameter is frozen, takes weight decay and is split by tensor parallelism, and then
by the order of its declaration. Every change to one of these moved the bytes.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from enum import IntEnum
from itertools import chain, islice, permutations

from blockport.converters.core.draft import Draft
from blockport.converters.core.settings import sections
from blockport.converters.formats.fast_llm.named import LORA_DOWN, LORA_UP
from blockport.converters.formats.fast_llm.tensors import FastLLMTable, Parameter, Spelling
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.model.config import DiscreteMamba2Config, Mamba2Config, ModelConfig, StochasticMixerConfig

SSMS = ("mamba", "mamba_2", "discrete_mamba_2")
_MAX_ORDERS = 120


class Revision(IntEnum):
    ORIGINAL = 0
    FROZEN_GROUPS = 1
    PARALLEL_SSM = 2
    BLOCK_REFACTOR = 3
    SPLIT_CONFIG = 4
    VERSION_0_3 = 5
    DECAY_REORDERED = 6

    @property
    def days(self) -> tuple[date, date]:
        """These are the first and last day on which it was on the main branch."""
        return {
            Revision.ORIGINAL: (eras.FIRST_COMMIT, eras.FROZEN_GROUPS),
            Revision.FROZEN_GROUPS: (eras.FROZEN_GROUPS, eras.PARALLEL_SSM - eras.DAY),
            Revision.PARALLEL_SSM: (eras.PARALLEL_SSM, eras.PARALLEL_SSM),
            Revision.BLOCK_REFACTOR: (eras.PARALLEL_SSM, eras.PARALLEL_SSM),
            Revision.SPLIT_CONFIG: (eras.SPLIT_CONFIG, date.max),
            Revision.VERSION_0_3: (eras.SPLIT_CONFIG, eras.DECAY_REORDERED - eras.DAY),
            Revision.DECAY_REORDERED: (eras.DECAY_REORDERED, date.max),
        }[self]


def possible_revisions(provenance: Provenance) -> list[Revision]:
    return [
        revision
        for revision in Revision
        if provenance.legacy == (revision < Revision.VERSION_0_3)
        and revision.days[0] <= provenance.latest
        and provenance.earliest <= revision.days[1]
    ]


def possible_mixer_orders(config: ModelConfig, provenance: Provenance) -> list[tuple[str, ...]]:
    """List the orders in which stochastic mixers may have been declared.

    Until January 2026 the order was the training config's, which saving loses, because it sorts the keys.
    """
    if (
        not any(isinstance(section, StochasticMixerConfig) for _, section in sections(config))
        or (provenance.code_date or provenance.earliest) > eras.MAPPINGS_SORTED
        or provenance.era == "0.4"
    ):
        return [()]
    return list(islice(permutations(sorted(set(chain(*provenance.mixer_names)))), _MAX_ORDERS))


class Rules:
    """The rules say what one revision does with each parameter of a model."""

    def __init__(
        self,
        revision: Revision,
        config: ModelConfig,
        provenance: Provenance,
        peft: Draft,
        mixer_order: tuple[str, ...] = (),
    ) -> None:
        self.revision = revision
        self._config, self._provenance, self._peft = config, provenance, peft
        self._specs = config.tensors()
        self._uses = {use.path: use for use in config.uses()}
        # July's fused dt rows lie exactly where August's separate ones do, so one spelling serves for both.
        spelling = Spelling(
            numbered=provenance.legacy or provenance.era == "0.3 (early)",
            attention="self_attn" if provenance.legacy else "mixer",
            loose_ssm=revision < Revision.SPLIT_CONFIG,
            loose_in_proj=revision < Revision.PARALLEL_SSM,
            heads_own_blocks=provenance.heads_own_blocks,
            mixer_order=mixer_order,
        )
        self.table = FastLLMTable(config, spelling)

    def parameters(self) -> Iterator[Parameter]:
        """Yield the parameters in the order of their declaration."""
        for parameter in self.table.parameters:
            if parameter.stored.endswith(".D") and self.revision < Revision.PARALLEL_SSM:
                mixer = self._uses[_block_path(parameter)].config.mixer
                if isinstance(mixer, DiscreteMamba2Config):
                    parameter = replace(parameter, shape=(mixer.n_qk_heads,))
            yield parameter
            layer = parameter.stored.rpartition(".")[0]
            is_last = parameter.stored.endswith(".bias") or f"{layer}.bias" not in self.table.links
            if self._is_adapted(parameter) and is_last:
                outputs, inputs = self.table.links[f"{layer}.weight"].shape
                rank, native = self._peft.count("rank", 8), parameter.native.rpartition(".")[0] + ".weight"
                yield replace(parameter, stored=layer + LORA_DOWN, native=native, shape=(rank, inputs), split=None)
                yield replace(parameter, stored=layer + LORA_UP, native=native, shape=(outputs, rank), split=None)

    def _is_adapted(self, parameter: Parameter) -> bool:
        """`key` and `value` among LoRA's layers never matched the fused layer, and so did nothing."""
        layers = self._peft.typed("layers", list, ["query"]) if self._peft.get("type") == "lora" else []
        return parameter.owner == "attention" and parameter.stored.split(".")[-2] in layers

    def decays(self, parameter: Parameter) -> bool:
        if self.revision >= Revision.DECAY_REORDERED:
            return bool(self._specs[parameter.native].weight_decay)
        leaf = parameter.stored.rpartition(".")[2]
        if leaf in ("A_log", "D", "z_bias") and parameter.owner in SSMS:
            return False
        if parameter.is_norm:
            return self.revision >= Revision.VERSION_0_3
        return leaf != "bias" or self.revision >= Revision.SPLIT_CONFIG

    def is_frozen(self, parameter: Parameter) -> bool:
        if self.revision == Revision.ORIGINAL:
            return False
        return self._has_no_learning_rate(parameter) or self._is_frozen_by_lora(parameter)

    def _is_frozen_by_lora(self, parameter: Parameter) -> bool:
        if self._peft.get("type") != "lora" or parameter.stored.endswith((LORA_DOWN, LORA_UP)):
            return False
        is_bias = parameter.stored.endswith(".bias") and not parameter.is_norm
        if self._is_adapted(parameter):
            return not is_bias
        if not self._peft.get("freeze_others", True) or parameter.owner in SSMS or ".router." in parameter.stored:
            return False
        return not is_bias or self.revision >= Revision.BLOCK_REFACTOR

    def _has_no_learning_rate(self, parameter: Parameter) -> bool:
        unreached = ("block", *SSMS) if self.revision < Revision.PARALLEL_SSM else SSMS
        if self.revision >= Revision.BLOCK_REFACTOR or parameter.owner not in unreached:
            return self._specs[parameter.native].lr_scale == 0
        # Until then a block's scale reached neither its norms nor an SSM, which had a list of scales of its own.
        if parameter.owner == "block":
            return False
        use = self._uses[_block_path(parameter)]
        mixer, scales = use.config.mixer, self._provenance.ssm_layer_scales or []
        number = min(use.index + 1, len(self._config.layout))  # The extra heads' blocks had the last one's number.
        if mixer is None or (mixer.lr_scale and scales[number : number + 1] != [0]):
            return False
        if self.revision >= Revision.PARALLEL_SSM:
            return True
        if isinstance(mixer, Mamba2Config):
            repeats_after = parameter.stored.endswith("conv1d_weight") and not mixer.repeat_kv_before_conv
            return not repeats_after and ".out_proj." not in parameter.stored
        return not parameter.stored.endswith("in_proj_weight")


def _block_path(parameter: Parameter) -> str:
    return ".".join(parameter.native.split(".")[:2])
