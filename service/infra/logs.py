"""The log has one line for each event, with the ids of the request and the job that it belongs to.

structlog is not used. Importing it adds about 70 ms to the start of every server and administrative command, and the
documented line format and the hiding of secrets would still have to be written here.
"""

import datetime
import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Literal

Format = Literal["auto", "json", "text"]

# Signed URLs are logged with every request for them, and a user may put a token anywhere by mistake.
_SECRETS = re.compile(r"bp_[0-9a-f]{64}|(?<=grant=)[\w.%-]+|(?<=://)[^\s/@:]*:[^\s/@]+(?=@)")
_labels: ContextVar[Mapping[str, object]] = ContextVar("labels", default=MappingProxyType({}))


@contextmanager
def labelled(**labels: object) -> Iterator[None]:
    """Add fields to every line that is logged within the block."""
    token = _labels.set({**_labels.get(), **{name: value for name, value in labels.items() if value is not None}})
    try:
        yield
    finally:
        _labels.reset(token)


def current(label: str) -> object:
    return _labels.get().get(label)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, process: str | None) -> None:
        super().__init__()
        self._as_json = as_json
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        message, labels = record.getMessage(), _labels.get()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            start = {"time": moment.isoformat(timespec="milliseconds"), "level": record.levelname, "message": message}
            fields = {**start, "process": self._process, **labels, **getattr(record, "fields", {}), "exception": trace}
            line = json.dumps({name: value for name, value in fields.items() if value is not None})
        else:
            ids = "".join(f" {name}={value}" for name, value in labels.items())
            line = f"{moment.astimezone():%Y-%m-%d %H:%M:%S} {record.levelname} {message}{ids}"
            line += f"\n{trace}" if trace else ""
        return _SECRETS.sub("[hidden]", line)


def configure(format_: Format, level: str, process: str | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(format_ == "json" or (format_ == "auto" and not sys.stderr.isatty()), process))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelName(level.upper())), force=True)
    logging.captureWarnings(True)
    logging.getLogger("blockport").setLevel(level.upper())
