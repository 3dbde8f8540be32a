"""A real Chromium, and a plain HTTP client that asks for pages."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.checkpoints import lacking
from support.service.pages import browsing

PATIENCE_MS = 120_000
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        lacking("Chromium is not on PATH.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a page of a server. From then on nothing may go wrong in it, and it may ask no other host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE_MS)

        def visit(server, path, *, expected_status=None):
            def on_message(message):
                # Chromium logs every answer that is not a success.
                if message.type == "error" and f"status of {expected_status}" not in message.text:
                    faults.append(message.text)

            page = context.new_page()
            page.on("console", on_message)
            page.on("pageerror", faults.append)
            page.on("request", lambda sent: sent.url.startswith((f"{server.url}/", "data:")) or faults.append(sent.url))
            page.goto(server.url + path)
            return page

        yield visit
    assert faults == []


@pytest.fixture
def web(server):
    with browsing(server) as web:
        yield web


@pytest.fixture
def model(server, owner):
    return server.upload_folder(f"{owner}/old")["model"]
