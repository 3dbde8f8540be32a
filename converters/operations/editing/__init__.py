"""An edit makes another model out of a checkpoint: with fewer blocks, other mixers or another vocabulary."""
