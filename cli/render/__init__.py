"""This package turns reports into text for the terminal, with one module for each kind of report."""
