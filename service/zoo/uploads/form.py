"""This module reads a multipart form as a sequence of parts.

Starlette's parser spools every file before the handler sees it. Here a thread pulls the body through the parser, so a
file is written once and a tar is unpacked while it arrives.

The `multipart` package would need no adapter for callbacks, but it silently cuts an unquoted boundary or file name at
its first `=` or `/`. Hand-written clients send those, and released servers accept them.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from blockport.service.infra.errors import UploadError


@dataclass(frozen=True)
class Part:
    field: str
    filename: str | None
    content: Iterator[memoryview]


def read_form(content_type: str, blocks: Iterator[bytes]) -> Iterator[Part]:
    """Yield the parts of a form. Each can be read only until the next is asked for."""
    kind, parameters = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise UploadError("The body must be multipart/form-data. Send it as `curl -F files=@checkpoint.tar` does.")
    events = _Events(parameters[b"boundary"], blocks).read()
    for event in events:
        if isinstance(event, dict):
            _, options = parse_options_header(event.get(b"content-disposition"))
            text = {key: value.decode(errors="surrogateescape") for key, value in options.items()}
            yield Part(text.get(b"name", ""), text.get(b"filename"), _content(events))


# A part is its headers, any number of pieces of content, and None.
_Event = dict[bytes, bytes] | memoryview | None


class _Events:
    """This turns the parser's callbacks into an iterator."""

    def __init__(self, boundary: bytes, blocks: Iterator[bytes]) -> None:
        self._boundary = boundary
        self._blocks = blocks
        self._ready: deque[_Event] = deque()
        self._headers: dict[bytes, bytes] = {}
        self._name, self._value = bytearray(), bytearray()
        self._complete = False

    def read(self) -> Iterator[_Event]:
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._end_headers,
                    "on_part_data": lambda data, start, end: self._ready.append(memoryview(data)[start:end]),
                    "on_part_end": lambda: self._ready.append(None),
                    "on_end": self._end_form,
                },
            )
            for block in self._blocks:
                parser.write(block)
                while self._ready:
                    yield self._ready.popleft()
        except FormParserError as error:
            raise UploadError(f"The multipart body is malformed: {error}. Send it as `curl -F` does.") from None
        if not self._complete:
            raise UploadError("The multipart body ends before its closing boundary. Send the whole upload again.")

    def _end_header(self) -> None:
        self._headers[bytes(self._name).lower()] = bytes(self._value)
        self._name.clear()
        self._value.clear()

    def _end_headers(self) -> None:
        self._ready.append(self._headers)
        self._headers = {}

    def _end_form(self) -> None:
        self._complete = True


def _content(events: Iterator[_Event]) -> Iterator[memoryview]:
    while isinstance(event := next(events), memoryview):
        yield event
