"""This module renders a model card as HTML that can run nothing and load nothing."""

import re
from urllib.parse import urljoin

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

MAX_CARD = 200_000
"""Only this many characters are rendered, since rendering is slow."""

_FRONT_MATTER = re.compile(r"\A---\r?\n.*?\n---[ \t]*\r?(\n|\Z)", re.DOTALL)
_TAGS = {
    *("p", "br", "hr", "blockquote", "pre", "code", "kbd", "details", "summary", "h3", "h4", "h5", "h6"),
    *("a", "b", "strong", "i", "em", "s", "del", "sub", "sup", "ul", "ol", "li", "dl", "dt", "dd"),
    *("table", "thead", "tbody", "tr", "th", "td"),
}
_ATTRIBUTES = {"a": {"href"}, "ol": {"start"}, "th": {"colspan", "rowspan"}, "td": {"colspan", "rowspan"}}
_markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def render_card(text: str, files_url: str) -> Markup:
    """Relative links lead to the revision's files, under `files_url`."""
    tokens = _markdown.parse(_FRONT_MATTER.sub("", text[:MAX_CARD]))
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            # The page itself uses h1 and h2.
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        if token.children:
            token.children = _without_images(token.children)

    def resolve(_tag: str, attribute: str, value: str) -> str | None:
        try:
            return urljoin(files_url, value) if attribute == "href" and not value.startswith("#") else value
        except ValueError:
            return None

    html = nh3.clean(
        _markdown.renderer.render(tokens, _markdown.options, {}),
        tags=_TAGS,
        attributes=_ATTRIBUTES,
        attribute_filter=resolve,
        url_schemes={"http", "https", "mailto"},
        link_rel="nofollow noopener noreferrer",
    )
    return Markup(html)


def _without_images(tokens: list[Token]) -> list[Token]:
    """Loading an image would tell its host who reads the card, so each becomes a link."""
    kept, in_link = [], False
    for token in tokens:
        in_link = token.type == "link_open" or (in_link and token.type != "link_close")
        if token.type != "image":
            kept.append(token)
            continue
        label = Token("text", "", 0, content=f"[{token.content or 'image'}]")
        link = Token("link_open", "a", 1, attrs={"href": token.attrs["src"]})
        kept += [label] if in_link else [link, label, Token("link_close", "a", -1)]
    return kept
