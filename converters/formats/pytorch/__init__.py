"""This package reads weights that were saved without an architecture: by FSDP, accelerate or `torch.save`."""
