"""The pages call formats, targets and options by these names, in place of the API's."""

from blockport.converters.formats import registry

FORMATS = registry.titles()

MIXERS = {
    "attention": "Attention",
    "latent_attention": "Latent attention",
    "mamba": "Mamba 1",
    "mamba_2": "Mamba 2 (Fast-LLM)",
    "discrete_mamba_2": "Discrete Mamba 2",
    "ssd": "Mamba-2 (SSD)",
    "gdn": "Gated delta net",
    "kda": "Kimi delta attention",
    "gated_convolution": "Gated convolution",
    "parallel": "Parallel mixers",
    "stochastic": "Stochastic",
}

OPTIONS = {
    "code_date": "Code date",
    "context_length": "Context length",
    "keep_optimizer": "Keep the optimizer state",
    "max_shard_size": "Largest weight file",
    "gpus": "GPUs",
}
"""These are the labels of the options whose names are not plain words. No config has a key of the same name."""

TARGETS = {
    "hf": "Hugging Face",
    "fast-llm": "Fast-LLM 0.4",
    "fast-llm-0.3": "Fast-LLM 0.3",
    "fast-llm-0.2-split": "Fast-LLM 0.2",
    "fast-llm-resume": "Fast-LLM 0.4, to resume training",
}


def target_title(target: str) -> str:
    """Name a target, such as `hf:llama`. A plugin's target keeps its own name."""
    if target.startswith("hf:"):
        return f"Hugging Face ({target.removeprefix('hf:')})"
    return TARGETS.get(target, target)


def option_title(name: str) -> str:
    return OPTIONS.get(name, name.replace("_", " ").capitalize())
