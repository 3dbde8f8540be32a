"""This package receives files and turns them into revisions."""
