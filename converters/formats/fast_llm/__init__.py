"""This package reads and writes the checkpoints and configs of every version of Fast-LLM."""
