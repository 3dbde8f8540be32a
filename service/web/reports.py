"""A child process renders a report, since that of a large model takes seconds to parse."""

from collections.abc import Callable
from typing import TypeVar

from markupsafe import Markup

from blockport.converters.core.report import CheckedReport, ConfigChange
from blockport.service.storage.reports import Packed
from blockport.service.web.plot import plots_of
from blockport.service.web.templating import TEMPLATES

R = TypeVar("R", bound=CheckedReport)


def render_report(packed: Packed[R], json_url: str, conceal: Callable[[bytes], bytes] = bytes) -> Markup:
    report = packed.unpack(conceal)
    return Markup(
        TEMPLATES.get_template("report/report.html").render(report=report, plots=plots_of(report), json_url=json_url)
    )


def render_changes(changes: list[ConfigChange]) -> Markup:
    return Markup(TEMPLATES.from_string('{% import "parts.html" as ui %}{{ ui.changes(items) }}').render(items=changes))
