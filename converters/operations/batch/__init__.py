"""This package converts whole archives of checkpoints."""
