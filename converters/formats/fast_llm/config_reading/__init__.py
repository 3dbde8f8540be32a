"""This package translates a Fast-LLM config of any version to the native one."""
