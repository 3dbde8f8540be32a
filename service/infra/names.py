"""Owners, models and tags are named by the Hugging Face Hub's rule, so that its clients can name every model."""

import re

from blockport.errors import UsageError

NAME = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?", re.ASCII)
NAME_RULE = (
    "1 to 96 letters, digits, `_`, `-` and `.`, with no `-` or `.` at either end, no `--` or `..`, and no `.git` at "
    "the end"
)


def check_name(name: str, what: str) -> str:
    if not NAME.fullmatch(name):
        raise UsageError(f"{name!r} is not {what}. Use {NAME_RULE}.")
    return name
