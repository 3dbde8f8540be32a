"""This package runs a checkpoint in its own code, in another interpreter. Nothing here imports torch."""
