"""Fixtures for tests in a browser. A conftest imports both."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium: the one on PATH, or else Playwright's own."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors, page.urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
    assert not errors
