"""This package migrates the sections of a training config that lie outside `model`, for Fast-LLM 0.4."""
