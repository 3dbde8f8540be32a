"""This package runs a job's work in a process that can be killed."""
