"""This module parses a posted form. It imports no web framework, so that a child process can take a long one."""

from urllib.parse import parse_qsl

from blockport.errors import UsageError

_MAX_FIELDS = 100


def parse_fields(body: bytes) -> dict[str, str]:
    """Return the fields of a form, without those that were left blank."""
    try:
        pairs = parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"Line {line} has a byte that is not UTF-8, so the form was not used. Send it as UTF-8."
        ) from None
    except ValueError:
        raise UsageError(f"A form has at most {_MAX_FIELDS} fields. Send fewer.") from None
    return {name: value.replace("\r\n", "\n") for name, value in pairs if value.strip()}
