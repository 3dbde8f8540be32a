"""This package prepares the longer texts of the pages: cards, code snippets and pasted configs."""
