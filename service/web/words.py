"""The pages call formats, targets and options by these names, in place of the API's."""

import re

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
    "full_run": "Run every sublayer",
    "source_config": "Config of the weights",
}
"""These are the labels of the options whose names are not plain words. No config has a key of the same name."""

FIELDS = OPTIONS | {
    "adapter": "LoRA adapter",
    "check": "Check the edit",
    "code_dates": "Code dates by pattern",
    "config": "Config",
    "derive": "Derive new mixers from the attention",
    "destination": "Save as",
    "device": "Run checks on",
    "drop_blocks": "Drop blocks",
    "dtype": "Cast the weights to",
    "exclude": "Leave out what matches",
    "folder": "Folder",
    "include": "Take only what matches",
    "include_unfinished": "Also unfinished steps",
    "kernels": "Also check the kernels",
    "latest": "Only the last step of each run",
    "message": "Commit message",
    "other": "Compare with",
    "private": "Private",
    "reference": "Recorded logits",
    "replace": "Replace mixers",
    "select": "Keep one mixer",
    "source": "Model on the Hub",
    "standalone": "Standalone",
    "suffix": "Suffix",
    "to": "Format",
    "tokenizer": "Tokenizer",
    "verify": "Verify",
    "vocab_size": "Vocabulary size",
}
"""These are the labels in the forms that start jobs. `prose` does not use them, as a config has such keys."""

TARGETS = {
    "hf": "Hugging Face",
    "fast-llm": "Fast-LLM 0.4",
    "fast-llm-0.3": "Fast-LLM 0.3",
    "fast-llm-0.2-split": "Fast-LLM 0.2",
    "fast-llm-resume": "Fast-LLM 0.4, to resume training",
}

SETTINGS = {
    "dtype": "Cast to",
    "main_mixer_name": "Main mixer",
    "n_qk_heads": "Query and key heads",
    "n_v_heads": "Value heads",
    "head_dim": "Head size",
    "key_head_dim": "Key head size",
    "value_head_dim": "Value head size",
    "window_size": "Window",
    "rotary.type": "Rotary",
    "rotary.theta": "Rotary base",
    "rotary.scale_factor": "Rotary scale",
    "d_inner": "Inner size",
    "d_xb": "Size of x and B",
    "dt_rank": "Step rank",
    "convolution_layer.kernel_size": "Convolution",
}
"""These are the labels of a config's keys that are not plain words."""

_PARTS = MIXERS | {"mlp": "MLP", "moe": "Mixture of experts", "hybrid_moe": "MLP beside experts"}


def format_title(name: str, era: str | None = None) -> str:
    """Name a format with its generation, such as `Fast-LLM 0.4` or `Hugging Face (llama)`."""
    title = FORMATS.get(name, name)
    if not era or name in ("blockport", "mamba_ssm"):
        return title
    if title.startswith("Fast-LLM"):
        return title.replace("Fast-LLM", f"Fast-LLM {era}")
    return f"{title} ({era})"


def part_title(kind: str) -> str:
    """Name a type of mixer or MLP."""
    return _PARTS.get(kind, kind)


def target_title(target: str) -> str:
    """Name a target, such as `hf:llama`. A plugin's target keeps its own name."""
    if target.startswith("hf:"):
        return f"Hugging Face ({target.removeprefix('hf:')})"
    return TARGETS.get(target, target)


def option_title(name: str) -> str:
    return OPTIONS.get(name) or SETTINGS.get(name) or name.replace("_", " ").capitalize()


def field_label(name: str) -> str:
    return FIELDS.get(name) or option_title(name)


def with_field_labels(message: str) -> str:
    """Put the label of a form's field wherever a message about a request names that field in backticks."""
    return re.sub(r"`([^`\n]+)`", lambda match: f"“{FIELDS[match[1]]}”" if match[1] in FIELDS else match[0], message)
