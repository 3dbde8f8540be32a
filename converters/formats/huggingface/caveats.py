"""These functions warn of what a user of a Hugging Face output would otherwise find out by loading it."""

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.option_names import option
from blockport.converters.formats.huggingface.carried import Carried
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.tokenizer import has_tokenizer
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Affine, LowRankSum
from blockport.model.config.latent_attention import AnyAttentionConfig
from blockport.model.config.mlp import MoEConfig
from blockport.model.config.section import known

_PRECISION = {"bfloat16": 2**-8, "float16": 2**-11}
_ROW_ALIGNMENT = 16
"""torch's grouped matrix product needs each row to be a multiple of this many bytes."""


def warn_of_gaps(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    if not has_tokenizer(checkpoint.side_files):
        checkpoint.log.warn(f"The output has no tokenizer. Add one with {option('tokenizer')}.")
    mixers = [mixer for block in config.blocks.values() for mixer in block.all_mixers]
    carried = Carried.of(checkpoint)
    needs_one = any(isinstance(mixer, AnyAttentionConfig) for mixer in mixers) or carried.model_type is None
    if needs_one and carried.context_length is None and not config.embeddings.position_embeddings.enabled:
        checkpoint.log.warn(
            "The source states no context length, so the output has only a default. "
            f"Give the length that the model was trained on with {option('context_length')}."
        )


def warn_of_missing_code(family: Family, checkpoint: Checkpoint) -> None:
    needed = dict.fromkeys(f"{entry.partition('.')[0]}.py" for entry in family.code.values())
    if missing := [name for name in needed if name not in checkpoint.side_files]:
        checkpoint.log.warn(
            f"transformers loads {family.model_type} only with its authors' code. Add {' and '.join(missing)}, and "
            f"the files that they import, from fast_llm_external_models/{family.name.removesuffix('_text')} in the "
            "Fast-LLM repository, or name that folder with --modeling-files."
        )


def warn_of_rounding(checkpoint: Checkpoint, tensors: Weights, dtype: str) -> None:
    folded = [name for name, tensor in tensors.items() if _was_widened(tensor)]
    if folded and dtype in _PRECISION:
        what = "an adapter or a setting" if checkpoint.adapter else "a setting"
        kept = all(tensors[name].dtype.name != dtype for name in folded)
        checkpoint.log.warn(
            f"{', '.join(folded[:3])}{' and others' if len(folded) > 3 else ''} absorbed {what}, which rounds in "
            f"{dtype} by up to {_PRECISION[dtype]:.2%} of each value."
            + (
                " The file holds them in float32, so the fold is exact if you load the model as float32."
                if kept
                else ""
            )
        )


def _was_widened(tensor: LazyTensor) -> bool:
    return any(isinstance(node, Affine | LowRankSum) and node.dtype.size > 2 for node in tensor.node.walk())


def warn_of_unaligned_experts(family: Family, checkpoint: Checkpoint, dtype: str) -> None:
    config = checkpoint.config
    layers = [block.mlp for block in config.blocks.values() if isinstance(block.mlp, MoEConfig)]
    widths = [width for mlp in layers for width in (config.hidden_size, known(mlp.intermediate_size))]
    unaligned = [width for width in widths if width * WEIGHT_TYPES[dtype].size % _ROW_ALIGNMENT]
    if unaligned and not family.code:
        checkpoint.log.warn(
            f"transformers 5's default kernel for experts cannot run a width of {unaligned[0]} in {dtype}. "
            'Pass experts_implementation="eager" to from_pretrained.'
        )
