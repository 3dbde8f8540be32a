"""This package calls functions in child processes, which can be stopped and which die with their parent."""
