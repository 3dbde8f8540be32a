"""This module translates 0.2's one `ssm` section, which three mixers share, to a mixer of one type."""

import math

from blockport.converters.core.draft import Draft
from blockport.converters.core.option_names import option
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.legacy_keys import DT_BIAS, MIXER_TYPES, refuse_unknown
from blockport.errors import AmbiguousCheckpointError

_COMMON = ("state_size", "d_inner", "convolution_layer", "z_layer", "x_layer", "output_layer", "d_weight")
_OWN_FIELDS = {
    "mamba": (*_COMMON, "dt_rank", "dt_layer", "a_log_weight", "x_projection_layer"),
    "mamba_2": (
        *_COMMON,
        *("d_xb", "dt_rank", "repeat_kv_before_conv"),
        *("b_layer", "c_layer", "dt_input_layer", "dt_layer", "a_log_weight"),
    ),
    "discrete_mamba_2": (*_COMMON, "n_qk_heads", "n_v_heads", "chunk_size", "b_layer", "c_layer"),
}
_KNOWN = {
    *(key for fields in _OWN_FIELDS.values() for key in fields),
    *("type", "expansion_factor", "conv_kernel_dimension", "activation_type", "add_bias_linear", "mamba_lr_scale"),
    *("dt_init", "dt_scale", *DT_BIAS, "normalization", "per_layer_lr_scale", "debug_ssm"),
}
_GROUPED_SIGNS = ("d_xb", "d_inner", "repeat_kv_before_conv", "dt_init", "dt_scale", "mamba_lr_scale", "type")


def mixer_types(model: Draft, ssm: Draft, blocks: int, extra_blocks: int, provenance: Provenance) -> list[str]:
    """List the mixer of each block, those of the extra prediction heads included."""
    refuse_unknown(ssm, _KNOWN)
    if provenance.partial and "hybrid_block_layout" not in model:
        raise model.refuse(
            "hybrid_block_layout", "the blocks that the other keys belong to depend on it", "To place them, add it"
        )
    layout = model.typed("hybrid_block_layout", list, ["m2d"])
    extra = model.get("default_mtp_type")
    for key, letters in (("hybrid_block_layout", layout), ("default_mtp_type", [extra or "t"])):
        if not letters or any(not isinstance(letter, str) or letter not in MIXER_TYPES for letter in letters):
            raise model.refuse(
                key,
                f"expected entries from {', '.join(MIXER_TYPES)}, found {model.get(key)!r:.80}",
                "Use only these entries",
            )
    if blocks % len(layout):
        raise model.refuse(
            "hybrid_block_layout",
            f"its {len(layout)} entries do not divide the {blocks} layers",
            "Give an entry for each layer, or correct num_layers",
        )

    letters = layout * (blocks // len(layout)) + [extra or layout[-1]] * extra_blocks
    types = dict(MIXER_TYPES)
    if "m2" in letters and _m2_is_discrete(ssm, letters, blocks, provenance):
        types["m2"] = "discrete_mamba_2"
        model.log.note("Until June 2025 the layout entry `m2` meant the discrete Mamba 2, and it does so here.")
    kinds = [types[letter] for letter in letters]
    _date(ssm, set(kinds[:blocks]), provenance)
    if extra_blocks and kinds[-1] != "attention":
        kinds[blocks:] = [_extra_ssm(kinds[:blocks], kinds[-1], provenance)] * extra_blocks
    if ssm.get("type") and (others := set(kinds) - {"attention", ssm.typed("type", str, "")}):
        raise ssm.refuse(
            "type",
            f"expected {others.pop()}, as hybrid_block_layout says, found {ssm.get('type')}",
            "Make the two keys agree",
        )
    return kinds


def _m2_is_discrete(ssm: Draft, letters: list[str], blocks: int, provenance: Provenance) -> bool:
    if provenance.tensor_names is not None:
        index = letters.index("m2")
        layer = index + 1 if index < blocks else blocks + 2
        grouped = any(provenance.has_tensor(name, f"layers.{layer}.") for name in ("A_log", "dt_proj.weight"))
        return not grouped and "d_xb" not in ssm
    if "m2d" in letters or any(key in ssm for key in _GROUPED_SIGNS):
        return False
    if provenance.written_by_fast_llm:  # Since July 2025 it always writes d_xb.
        return True
    if provenance.code_date is not None:
        return provenance.code_date < eras.GROUPED_MAMBA
    if "n_qk_heads" in ssm or "n_v_heads" in ssm:
        raise AmbiguousCheckpointError(
            f"{provenance.name}: the layout entry `m2` meant the discrete Mamba 2 until {eras.DISCRETE_RENAMED} "
            f"and another mixer from {eras.GROUPED_MAMBA}, and this config fits both. Pass {option('code_date')} "
            "with the date of the Fast-LLM commit that it was written for."
        )
    ssm.log.warn(
        f"`m2` was read as the mixer of that name since {eras.GROUPED_MAMBA}. In a config from before "
        f"{eras.DISCRETE_RENAMED} it meant the discrete Mamba 2: for such a one, pass {option('code_date')}."
    )
    return False


def _extra_ssm(decoder: list[str], stated: str, provenance: Provenance) -> str:
    """From August 2025 `default_mtp_type` only chose between attention and the layout's one kind of SSM."""
    present = set(decoder) - {"attention"}
    if len(present) != 1 or stated in present:
        return stated
    if provenance.tensor_names is None:
        question = f"default_mtp_type at first gave the extra heads a {stated}, and later the layout's kind of SSM."
        return stated if provenance.predates(eras.ONE_SSM_KIND, question) else present.pop()
    prefix = f"layers.{len(decoder) + 2}."
    if provenance.has_tensor("x_proj.weight", prefix):
        return "mamba"
    return "mamba_2" if provenance.has_tensor("A_log", prefix) else "discrete_mamba_2"


def _date(ssm: Draft, kinds: set[str], provenance: Provenance) -> None:
    provenance.since(eras.GROUPED_MAMBA if "mamba_2" in kinds else eras.FIRST_HYBRIDS)
    if "type" in ssm:
        provenance.era = "0.2-split"
        provenance.since(eras.SPLIT_CONFIG)
        return
    provenance.until(eras.SPLIT_CONFIG)
    if not provenance.written_by_fast_llm:
        return
    if "d_xb" not in ssm:
        provenance.era = "0.2 (April to June 2025)"
        provenance.until(eras.GROUPED_MAMBA)
    elif "normalization" not in ssm:
        provenance.era = "0.2 (September 2025)"
        provenance.since(eras.PARALLEL_SSM)
    else:
        provenance.since(eras.GROUPED_MAMBA)
        named = "mamba_2" in kinds and provenance.tensor_names is not None
        months = ("August" if provenance.has_tensor("dt_in_proj.weight") else "July") if named else "July or August"
        provenance.era = f"0.2 ({months} 2025)"


def drop_unused(ssm: Draft, provenance: Provenance) -> None:
    if "normalization" in ssm:
        ssm.log.note("Dropped ssm.normalization, which no SSM ever used: their blocks use transformer.normalization.")
    if any(scale not in (None, 1) for scale in ssm.typed("per_layer_lr_scale", list, [])):
        provenance.ssm_layer_scales = ssm.get("per_layer_lr_scale")
        ssm.log.note(
            "Dropped ssm.per_layer_lr_scale, which the last 0.2 and all later versions do not use. Code from June to "
            "August 2025 did apply it to the SSM mixers: to keep that, set `lr_scale` on the mixers of named blocks."
        )
    ssm.drop(["normalization", "per_layer_lr_scale", "debug_ssm"], "Unused.")


def typed_mixer(
    ssm: Draft, kind: str, transformer: Draft, biases: tuple[bool, tuple[str, ...]], provenance: Provenance
) -> Draft:
    """`biases` is the block's `add_linear_biases` and its source, which SSMs obey only in the split spelling."""
    ssm, mixer = ssm.copy(), ssm.new()
    split = "type" in ssm
    mixer.set("type", kind, None, ssm.sources("type"))
    ssm.rename({**{key: key for key in _OWN_FIELDS[kind]}, "mamba_lr_scale": "lr_scale"}, mixer)
    ssm.move("conv_kernel_dimension", "convolution_layer.kernel_size", mixer)
    if kind == "discrete_mamba_2":
        ssm.move("activation_type", "convolution_layer.activation", mixer)
    ssm.drop("activation_type", "Only the discrete mixer obeyed it; the others always use silu.")
    _derive_sizes(mixer, ssm, transformer, provenance)

    if split:
        mixer.set("add_linear_biases", biases[0], None, biases[1])
    elif kind == "mamba":
        mixer.set("add_linear_biases", False, "Mamba 1 had no linear biases, whatever the config said.")
        ssm.drop("add_bias_linear", "Mamba 1 ignored it.")
    else:
        reason = "The SSM's biases followed add_bias_linear, not transformer.add_linear_biases."
        mixer.set(
            "add_linear_biases", ssm.typed("add_bias_linear", bool, False), reason, ssm.sources("add_bias_linear")
        )
    # In 0.2 these biases did not follow any switch, and from 0.3 on they do.
    fixed = {"convolution_layer": kind != "mamba"} | ({} if kind == "discrete_mamba_2" else {"dt_layer": True})
    for layer, enabled in (fixed | ({"output_layer": False} if kind == "mamba" else {})).items():
        if enabled != mixer.get("add_linear_biases"):
            mixer.default(
                f"{layer}.bias.enabled", enabled, f"In 0.2 this layer {'always' if enabled else 'never'} had a bias."
            )
    _carry_initialization(mixer, ssm)
    ssm.drop(ssm, "No mixer of this model has such a field.")
    return mixer


def _derive_sizes(mixer: Draft, ssm: Draft, transformer: Draft, provenance: Provenance) -> None:
    hidden = transformer.count("hidden_size", 1024)
    if mixer.get("d_inner") is None:
        if provenance.partial and "expansion_factor" in ssm and "hidden_size" not in transformer:
            raise ssm.refuse(
                "expansion_factor", "it becomes d_inner", "To compute it, add transformer.hidden_size, or give d_inner"
            )
        inner = int(ssm.typed("expansion_factor", float, 2.0) * hidden)
        mixer.set("d_inner", inner, "d_inner = expansion_factor x hidden_size.", ssm.sources("expansion_factor"))
    ssm.drop("expansion_factor", "d_inner is given, and overrides it.")
    if mixer.get("type") == "mamba_2":
        mixer.default("d_xb", hidden, "The old default, hidden_size.")
    if mixer.get("type") != "discrete_mamba_2" and mixer.get("dt_rank") in (None, -1, "auto"):
        mixer.set("dt_rank", math.ceil(hidden / 16), "The old default, hidden_size / 16 rounded up.")


def _carry_initialization(mixer: Draft, ssm: Draft) -> None:
    if mixer.get("type") != "discrete_mamba_2" and (sources := ssm.sources(*DT_BIAS)):
        scheme = mixer.section("dt_layer.bias.initialization")
        scheme.set("type", "mamba_dt_bias", "The dt_* fields are now an initialisation scheme.", sources[:1])
        ssm.rename(DT_BIAS, scheme)
    if mixer.get("type") == "mamba_2" and (sources := ssm.sources("dt_init", "dt_scale")):
        scale = ssm.typed("dt_scale", float, 1.0) * mixer.count("dt_rank", 1) ** -0.5
        schemes = {"random": {"type": "uniform", "scale": scale}, "constant": {"type": "fill", "value": scale}}
        if (choice := ssm.typed("dt_init", str, "random")) not in schemes:
            raise ssm.refuse("dt_init", f"expected random or constant, found {choice}", "Choose one of the two")
        mixer.set("dt_layer.weight.initialization", schemes[choice], "Its size is dt_scale / sqrt(dt_rank).", sources)
