"""This module loads the templates. It imports no web framework, so that a child process can render them too."""

from pathlib import Path

import jinja2

import blockport
from blockport.converters.core import display
from blockport.converters.formats import registry
from blockport.service.web import filters, words

ROWS = 500
"""A long table shows this many rows on each of its pages."""

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    size=display.size,
    quantity=filters.quantity,
    figure=filters.figure,
    moment=filters.moment,
    setting=display.setting,
    prose=filters.prose,
    dotted=filters.dotted,
    reference=filters.reference,
    format_title=words.format_title,
    part=words.part_title,
    target=words.target_title,
    option=words.option_title,
    labelled=words.with_field_labels,
    label=words.field_label,
    ranges=display.ranges,
)
TEMPLATES.globals.update(
    model_url=filters.model_url,
    with_query=filters.with_query,
    ROWS=ROWS,
    MIXERS=words.MIXERS,
    FORMATS=words.FORMATS,
    TARGETS=registry.targets(),
    version=blockport.__version__,
)
