"""This package queues, claims and finishes jobs of any kind."""
