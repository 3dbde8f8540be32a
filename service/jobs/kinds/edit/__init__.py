"""An edit job makes a new revision of a model with fewer blocks, other mixers or another vocabulary."""
