"""These template filters format values for the pages."""

import datetime
import re
from urllib.parse import urlencode

from markupsafe import Markup, escape

from blockport.service.web import words

_REFERENCE = re.compile(r"(?P<model>\w[\w.-]*/\w[\w.-]*)@(?P<revision>[0-9a-f]{40})", re.ASCII)
_TARGET = re.compile(r"(?<![\w/.:@'\"-])(?<!--to )(hf(:\w+)?|fast-llm(-[\w.-]*\w)?)(?![\w/@-]|[.:][\w/])")
"""This finds a target's name in a sentence, but not in a path, a model's name or a command."""


def quantity(amount: float) -> str:
    for unit in ("", "K", "M", "B"):
        if amount < 999.5:
            return f"{amount:.3g}{unit}"
        amount /= 1000
    return f"{amount:.3g}T"


def figure(value: float | None) -> str:
    """Format an error or a tolerance. A report holds None in place of NaN and infinity."""
    if value is None:
        return "not finite"
    if value == 0 or 0.01 <= value < 100:
        return f"{value:.3g}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def moment(value: datetime.datetime) -> Markup:
    """Format a time in UTC. `pages.js` rewrites it in the reader's time zone."""
    return Markup('<time datetime="{}">{}</time>').format(value.isoformat(), f"{value:%Y-%m-%d %H:%M} UTC")


def prose(text: str) -> Markup:
    """Show the backticked names in a message as code, or by the pages' word for them, and escape everything else."""
    pieces = re.split(r"`([^`\n]+)`", text)
    return Markup().join(_name(each) if n % 2 else _with_titles(each) for n, each in enumerate(pieces))


def _with_titles(text: str) -> str:
    return _TARGET.sub(lambda match: words.target_title(match[0]), text)


def _name(name: str) -> str:
    if name in words.OPTIONS:
        return f"“{words.OPTIONS[name]}”"
    title = words.target_title(name)
    return Markup("<code>{}</code>").format(name) if title == name else title


def dotted(name: str, dot: str = ".") -> Markup:
    """Let a long name wrap after its dots, or after another separator."""
    return (dot + Markup("<wbr>")).join(map(escape, name.split(dot)))


def with_query(path: str, **values: object) -> str:
    query = urlencode({name: value for name, value in values.items() if value})
    return f"{path}?{query}" if query else path


def model_url(model: str, revision: str | None = None, tab: str = "", **values: object) -> str:
    """Return the URL of a model's page.

    The revision goes in the query, so that the path cannot be taken for a Hub client's `/owner/name/resolve/...`.
    """
    path = f"/models/{model}/{tab}".rstrip("/")
    return with_query(path, revision=None if revision == "main" else revision, **values)


def reference(text: str) -> Markup:
    """Link the text to its model if it has the form `owner/name@revision`."""
    if not (match := _REFERENCE.fullmatch(text)):
        return escape(text)
    link = Markup('<a data-revision="{}" href="{}">{}<span class="at">@{}</span></a>')
    return link.format(text, model_url(match["model"], match["revision"]), match["model"], match["revision"][:8])
