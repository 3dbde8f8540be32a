"""This package decides who sent a request, and what they may do."""
