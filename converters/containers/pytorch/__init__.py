"""These containers read what PyTorch saves. They need no torch, and run nothing that a file names."""
