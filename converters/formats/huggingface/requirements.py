"""This module says what the users of each type must install."""

NOT_IN_VERSION_4 = (
    "gemma4_text",
    "kimi_linear",
    "lfm2_moe",
    "nemotron_h",
    "olmo_hybrid",
    "qwen3_5_moe_text",
    "qwen3_5_text",
)
_WITH_THEIR_AUTHORS_CODE = {
    "apriel_hybrid_ssm": "einops, mamba-ssm, causal-conv1d and a CUDA GPU",
    "apriel2_text": "einops; every mixer but attention needs a CUDA GPU, mamba-ssm and causal-conv1d, "
    "and gdn and kda also fla-core",
}
_WITH_THEIR_AUTHORS_CODE["apriel2"] = _WITH_THEIR_AUTHORS_CODE["apriel2_text"]


def runs_in(model_type: str) -> str:
    if needs := _WITH_THEIR_AUTHORS_CODE.get(model_type):
        return f"transformers with its authors' modelling files, which need {needs}"
    versions = "5" if model_type in NOT_IN_VERSION_4 else "4.57 or 5"
    return f"transformers {versions}, with nothing else to install"
