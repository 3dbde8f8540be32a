"""Each format is read into a `Checkpoint` and written from one. registry.py lists them."""
