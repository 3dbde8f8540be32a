"""This package holds what all formats share: the checkpoint, the options and the reports."""
