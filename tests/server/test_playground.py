"""In headless Chromium: the one on PATH, or else Playwright's own."""

import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from support import GOLDEN

MARKUP = "</script><img src=x onerror=\"document.title='injected'\">$viewer"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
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


def scrub(page, step=None):
    slider = page.get_by_label("Step")
    slider.fill(str(step or slider.get_attribute("max")))


def decode(page):
    page.get_by_role("button", name="Decode").click()
    expect(page.locator(".figures").last).not_to_be_empty()
    page.wait_for_timeout(300)  # the player's next tick
    scrub(page)


def test_two_decoders_side_by_side(page, serve):
    server = serve("tiny")
    page.goto(server.url)
    expect(page.locator(".example")).to_have_count(4)
    decode(page)
    chat = [{"role": "user", "content": page.get_by_label("Prompt").input_value()}]
    for pane in page.locator(".pane").all():
        [result] = server.llm.chat(chat, decoder=pane.locator("input").input_value())
        assert pane.locator(".canvas").text_content() == result.text + "∎"
        expect(pane.locator(".figures")).to_contain_text(f"{result.forwards} forwards")
        expect(pane.locator(".figures")).to_contain_text("tokens/s")

    scrub(page, 1)
    assert page.locator(".canvas").first.locator("span").count() <= 2 * 32  # the window of `redraft`
    assert all(url.startswith(server.url) for url in page.urls)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_masks_revisions_rollbacks_errors_and_the_key(page, serve):
    page.goto(serve(api_key="secret").url)
    page.get_by_label("API key").fill("secret")
    page.get_by_label("API key").blur()
    expect(page.locator("#model")).to_have_text("served")
    page.get_by_label("Max tokens").fill("24")
    page.get_by_label("First decoder").fill("spd")
    page.get_by_label("Second decoder").fill("rdd:factor=0.01,sensitivity=9")
    decode(page)
    assert page.locator(".canvas .revised").count() and page.locator(".canvas .reopened").count()
    assert not page.locator(".canvas .mask").count()
    scrub(page, 1)
    assert page.locator(".canvas .mask").count()

    page.get_by_label("First decoder").fill("<img src=x>")
    decode(page)
    expect(page.locator(".error")).to_contain_text("unknown decoder '<img src=x>'")
    assert not page.locator("img").count()


def test_a_models_markup_stays_text(page, serve):
    server = serve()
    server.llm.tokenizer.decode = lambda ids: MARKUP
    page.goto(server.url)
    page.get_by_label("Max tokens").fill("2")
    decode(page)
    expect(page.locator(".canvas").first).to_contain_text(MARKUP)
    assert not page.locator("img").count()


def test_a_saved_trace_is_the_same_view_in_one_file(page, tmp_path):
    command = [
        "generate",
        MARKUP,
        "--model",
        GOLDEN / "sdar",
        "--max-tokens",
        "9",
        "--trace",
        tmp_path / "trace.html",
    ]
    text = subprocess.check_output([sys.executable, "-m", "redraft", *command], text=True)
    page.goto((tmp_path / "trace.html").as_uri())
    scrub(page)
    assert page.locator("#prompt").text_content() == MARKUP
    assert page.locator(".canvas").text_content() == text.removesuffix("\n")
    assert page.title() == "Redraft trace" and len(page.urls) == 1
