"""This package translates the native config to that of a Fast-LLM version."""
