"""This package holds the facts about each Fast-LLM version that reading and writing share."""
