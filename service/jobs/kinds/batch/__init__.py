"""A batch job starts a conversion job for each of many checkpoints."""
