"""This module splits a model card into its front matter and its prose, for the model's page."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from blockport.converters.core import display
from blockport.converters.io.documents import parse_document
from blockport.errors import ConfigError
from blockport.service.web.texts.card_markup import render_markdown

MAX_CARD = 200_000
"""Only this many characters are rendered, since rendering is slow."""

_FRONT_MATTER = re.compile(r"---[ \t]*\r?\n(.*?\n)---[ \t]*\r?(\n|\Z)", re.DOTALL)
_KEY = re.compile(r"[a-z_][\w.-]*")


@dataclass(frozen=True)
class ShownCard:
    html: Markup
    front_matter: str = ""
    licence: str = ""


def render_card(text: str, files_url: str) -> ShownCard:
    text = text[:MAX_CARD]
    if (match := _FRONT_MATTER.match(text)) and (metadata := _metadata(match[1])):
        # The Hub's `license: other` leaves the name to `license_name`.
        stated = metadata.get("license_name") or metadata.get("license") or []
        licence = ", ".join(map(display.setting, stated if isinstance(stated, list) else [stated]))
        return ShownCard(render_markdown(text[match.end() :], files_url), match[1], licence)
    return ShownCard(render_markdown(text, files_url))


def _metadata(text: str) -> dict[str, Any]:
    """Return nothing for prose between two rules. `Note: read this` is YAML too, but the Hub has no such key."""
    with suppress(ConfigError):
        document = parse_document(text, "the card")
        if any(_KEY.fullmatch(str(key)) for key in document):
            return document
    return {}
