"""The pages as a browser without JavaScript sees them."""

import contextlib
import re
from html.parser import HTMLParser

import httpx

HOSTILE = "\"'><img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, response, status=200):
        super().__init__()
        assert response.status_code == status, response.text
        assert response.headers["content-type"].startswith("text/html")
        assert "default-src 'none'" in response.headers["content-security-policy"]
        self.path, self.elements, self._text = response.url.path, [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._text).split())
        assert not [name for _, attributes in self.elements for name in attributes if re.match("on|style", name)]
        assert all(source.startswith("/static/") for source in self.values("script", "src") + self.values("img", "src"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._text.append(data)

    def values(self, tag, attribute, **having):
        found = (each for name, each in self.elements if name == tag and having.items() <= each.items())
        return [each.get(attribute, "") for each in found]


@contextlib.contextmanager
def browsing(server, secret=None):
    headers = {"Accept": "text/html", "Origin": server.url}
    with httpx.Client(base_url=server.url, headers=headers, follow_redirects=True, timeout=120, trust_env=False) as web:
        if secret:
            Page(web.post("/sign-in", data={"token": secret}))
        yield web
