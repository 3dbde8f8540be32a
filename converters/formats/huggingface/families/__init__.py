"""This package describes every `model_type` that can be read or written."""

from blockport.converters.formats.huggingface.families import (
    apriel,
    attention,
    deepseek,
    falcon_h1,
    gemma,
    kimi,
    lfm2,
    nemotron,
    olmo,
    qwen,
    ssm,
    zamba2,
)
from blockport.converters.formats.huggingface.templates.family import Family


def _by_name(*families: Family) -> dict[str, Family]:
    return {family.name: family for family in families}


STOCK = _by_name(
    attention.LLAMA,
    attention.MISTRAL,
    attention.QWEN2,
    attention.QWEN3,
    attention.MIXTRAL,
    attention.STARCODER2,
    attention.GPT2,
    ssm.MAMBA,
    ssm.FALCON_MAMBA,
    ssm.MAMBA2,
    ssm.JAMBA,
    ssm.BAMBA,
    ssm.GRANITE,
    nemotron.NEMOTRON_H,
    lfm2.LFM2,
    lfm2.LFM2_MOE,
    falcon_h1.FALCON_H1,
    zamba2.ZAMBA2,
    qwen.QWEN3_MOE,
    qwen.QWEN3_NEXT,
    qwen.QWEN3_5,
    qwen.QWEN3_5_MOE,
    olmo.OLMO_HYBRID,
    deepseek.DEEPSEEK_V3,
    kimi.KIMI_LINEAR,
    attention.MINISTRAL,
    gemma.GEMMA3,
    gemma.GEMMA4,
)
"""transformers has these types, which are listed simplest first."""

WRITABLE = STOCK | _by_name(apriel.HYBRID, apriel.APRIEL2)
READABLE = WRITABLE | _by_name(
    apriel.APRIEL,
    apriel.APRIEL_H,
    apriel.LLAMBA,
    apriel.SSM,
    apriel.SSM_HYBRID,
    apriel.THINKER_HYBRID,
    attention.MTP_LLAMA,
)
