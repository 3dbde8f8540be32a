"""This package checks stored files, and frees those that nothing uses."""
