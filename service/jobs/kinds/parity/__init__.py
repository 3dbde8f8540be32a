"""A parity job checks revisions that already exist."""
