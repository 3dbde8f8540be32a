"""This package handles Hugging Face folders: stock types, Fast-LLM's own types and the `mamba_ssm` format."""
