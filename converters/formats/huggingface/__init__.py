"""Hugging Face folders: the stock types of transformers, Fast-LLM's own types, and the original `mamba_ssm` format."""
