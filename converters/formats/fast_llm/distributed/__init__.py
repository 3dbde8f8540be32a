"""Training checkpoints hold flat shards without names, so their layout must be rebuilt from the config."""
