"""This package reads and writes bytes: source files, documents, the Hub, and publishing an output."""
