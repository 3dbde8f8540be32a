"""This module takes the links to deleted revisions out of a rendered page.

Lineage, reports and jobs outlive the revisions that they name. A link to one carries `data-revision`, and one query
settles all such links of a page, those that a child process has rendered included. No user's text can pose as one,
since it is escaped, and a card loses that attribute.
"""

import re

from blockport.service.zoo.catalogue import Zoo

_LINK = re.compile(r'<a data-revision="(?P<reference>[^"<>]+)"[^<>]*>(?P<text>.*?)</a>')


def unlink_deleted(html: str, zoo: Zoo) -> str:
    if not (named := {link["reference"] for link in _LINK.finditer(html)}):
        return html
    deleted = zoo.deleted(named)
    plain = '<span class="deleted">{} (deleted)</span>'
    return _LINK.sub(lambda link: plain.format(link["text"]) if link["reference"] in deleted else link[0], html)
