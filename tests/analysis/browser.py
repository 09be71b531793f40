"""A headless Chromium that notes whatever a page complains of or asks for."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

_QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync")


@dataclass
class Visit:
    page: Any
    errors: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)


@contextmanager
def chromium():
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    if (program := next(filter(None, found), None)) is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def visit(browser, url):
    """A request to anywhere but the page's own origin is noted, and never sent."""
    page = browser.new_page(viewport={"width": 1180, "height": 900})
    seen = Visit(page)

    def gate(route):
        if route.request.url.startswith(url):
            route.continue_()
        else:
            seen.requests.append(route.request.url)
            route.abort()

    page.route("**/*", gate)
    page.on("console", lambda line: line.type == "error" and seen.errors.append(line.text))
    page.on("pageerror", lambda error: seen.errors.append(str(error)))
    page.set_default_timeout(60_000)
    page.goto(url)
    yield seen
    page.close()
