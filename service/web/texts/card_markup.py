"""This module turns a card's Markdown into HTML that can run nothing and load nothing."""

import re
from collections import Counter
from itertools import pairwise
from urllib.parse import urljoin

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token
from markupsafe import Markup

_HEADINGS = ("h3", "h4", "h5", "h6")
_KEPT = {
    *("p", "br", "hr", "blockquote", "pre", "code", "kbd", "details", "summary", *_HEADINGS),
    *("a", "b", "strong", "i", "em", "del", "sub", "sup", "ul", "ol", "li", "dl", "dt", "dd"),
    *("table", "thead", "tbody", "tr", "th", "td"),
}
_LEFT_OUT = {
    *("h1", "h2", "div", "span", "center", "font", "small", "u", "ins", "mark", "section", "script", "style"),
    *("img", "picture", "source", "figure", "figcaption", "caption", "colgroup", "col", "tfoot"),
}
_HTML = _KEPT | _LEFT_OUT
"""Any other tag is text. In a card, `<s>` is a token as `<eos>` is, and only `~~` strikes out."""
_TAG = re.compile(r"</?([A-Za-z][^\s/<>]*)")
_ATTRIBUTES = {
    "a": {"href", "id", "name"},
    "ol": {"start"},
    **{cell: {"colspan", "rowspan"} for cell in ("th", "td")},
    **{heading: {"id"} for heading in _HEADINGS},
}
_ANCHOR = "card-"
"""A card's anchors begin with this, so that none takes the id of a part of the page."""


def _known_html_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A token alone on its line must not turn the Markdown below it into HTML."""
    tag = _TAG.match(state.src, state.bMarks[start] + state.tShift[start])
    return (tag is None or tag[1].lower() in _HTML) and html_block(state, start, end, silent)


_markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_markdown.block.ruler.at("html_block", _known_html_block, {"alt": ["paragraph", "reference", "blockquote"]})


def render_markdown(text: str, files_url: str) -> Markup:
    """Relative links lead to the revision's files, under `files_url`."""
    tokens = _markdown.parse(text)
    _name_headings(tokens)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            # The page itself uses h1 and h2.
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        if token.children:
            token.children = _without_images(token.children)
        for each in (token, *(token.children or ())):
            if each.type in ("html_block", "html_inline"):
                each.content = _TAG.sub(_escape_unless_html, each.content)

    def resolve(_tag: str, attribute: str, value: str) -> str | None:
        if attribute in ("id", "name"):
            return _ANCHOR + value.lower()
        if attribute != "href":
            return value
        try:
            return f"#{_ANCHOR}{value[1:].lower()}" if value.startswith("#") else urljoin(files_url, value)
        except ValueError:
            return None

    html = nh3.clean(
        _markdown.renderer.render(tokens, _markdown.options, {}),
        tags=_KEPT | {"s"},
        attributes=_ATTRIBUTES,
        attribute_filter=resolve,
        url_schemes={"http", "https", "mailto"},
        link_rel="nofollow noopener noreferrer",
    )
    return Markup(html)


def _escape_unless_html(tag: re.Match[str]) -> str:
    return tag[0] if tag[1].lower() in _HTML else f"&lt;{tag[0][1:]}"


def _name_headings(tokens: list[Token]) -> None:
    """Give each heading the anchor that it has on GitHub and on the Hub, for which a card's own links are written."""
    seen: Counter[str] = Counter()
    for heading, inline in pairwise(tokens):
        if heading.type == "heading_open":
            title = "".join(each.content for each in inline.children or () if each.type in ("text", "code_inline"))
            name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            heading.attrSet("id", f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1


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
