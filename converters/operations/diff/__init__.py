"""`diff` lists the settings and tensors that differ between two checkpoints. Start at `run`."""
