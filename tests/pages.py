"""For browser tests of the playground and of saved traces."""

import threading
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from redraft.decoding.decoder import Prediction
from support import wait_until

MARKUP = "</script><img src=x onerror=\"document.title='injected'\">$viewer"
MIA = "Mia has 14 apples. She buys 9 more. Then she gives 5 to Tom. How many are left?"
SPLIT_CHARACTERS = "I love pizza 🍕🎉 ありがとう ✅ done → next, x ≤ 5, √2 ≈ 1.41 ÷ שלום 你好"


def probe(name):
    """A function of pages.js, for Playwright to evaluate."""
    return f"(...given) => ({Path(__file__).with_suffix('.js').read_text()}).{name}(...given)"


def user(content):
    return [{"role": "user", "content": content}]


def repeatable(name):
    """How much `speculative` drafts depends on timings, unless it is told not to adapt."""
    return "speculative:adaptive=false" if name == "speculative" else name


def dictate(llm, text):
    """The model now answers anything with `text`, an end token, and then words that are no part of it."""
    script = np.array(
        [*llm.tokenizer.encode(text), llm.checkpoint.stop_ids[0], *llm.tokenizer.encode(" more")]
    )

    def predict(request, span):
        places = request.predicted(span) - request.canvas.prompt_length
        tokens = script[places.clip(max=len(script) - 1)]
        confidence = np.where(places % 7 == 3, 0.8, 0.99).astype(np.float32)  # so that steps leave gaps
        return Prediction(tokens, confidence, tokens, confidence, entropy=1 - confidence, margin=confidence)

    llm.engine.runner.predict = lambda batch: [predict(*each) for each in batch]


def hold_forwards(server):
    """Each forward now waits for a permit."""
    permits, runner = threading.Semaphore(0), server.llm.engine.runner
    run = runner.run
    runner.run = lambda step: permits.acquire() and run(step)
    server.on_exit(permits.release, 10_000)
    return permits


def choose(page, first, second=""):
    for label, spec in [("First", first), ("Second", second)]:
        page.get_by_label(f"{label} decoder's spec").evaluate(
            "(field, spec) => { field.value = spec; "
            "field.dispatchEvent(new Event('input', { bubbles: true })) }",
            spec,
        )


def open_playground(page, server):
    page.goto(server.url)
    page.wait_for_selector("#examples button, #problem:not(:empty)")


def decode(page, button="Decode"):
    page.get_by_role("button", name=button, exact=True).click()
    wait_for_the_end(page)


def wait_for_the_end(page):
    wait_until(page.locator("#stop").is_disabled)


def scrub(page, step=None):
    slider = page.get_by_label("Step", exact=True)
    slider.fill(str(step or slider.get_attribute("max")))


def ending_mark(page):
    return (
        page.locator(".tail").first.evaluate("(tail) => getComputedStyle(tail, '::after').content").strip('"')
    )


def check_steps(page, drafts, pane=0):
    """Each step reads as its draft, going forwards or backwards, and the last is the answer."""
    drafts = [draft for draft in drafts if draft.step]
    texts, steps = list(map(str, drafts)), list(range(1, len(drafts) + 1))
    shown = page.locator(".canvas").nth(pane).evaluate(probe("textAtEachStep"), [*steps[::-1], *steps])
    assert shown == [*texts[::-1], *texts]
    assert shown[-1] == drafts[-1].result.text
    assert page.locator(".status").nth(pane).text_content().partition(":")[0] == f"Step {len(drafts)}"
    return texts


def check_contrast(page):
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        lowest = page.evaluate(probe("lowestContrast"))
        assert lowest["text"] >= 4.5 and lowest["edges"] >= 3, (scheme, lowest)


def check_print(page):
    """At a step with masks. Browsers print a background only where the page asks for exact colours."""
    page.emulate_media(media="print", color_scheme="dark")
    for mark in (".canvas .mask", ".canvas .token", "#legend .doubtful"):
        expect(page.locator(mark).first).to_have_css("print-color-adjust", "exact")
    expect(page.locator(".canvas .mask").first).to_have_css("border-top-style", "solid")
    expect(page.locator(".pane").first).to_have_css("background-color", "rgb(255, 255, 255)")
    assert page.locator(".canvas").first.evaluate("(node) => node.scrollHeight == node.clientHeight")


def check_right_to_left(node):
    """Its closing punctuation lies to the left of its first letter."""
    left_of = probe("leftOfCharacter")
    assert node.evaluate(left_of, len(node.text_content()) - 1) < node.evaluate(left_of, 0)


def check_width(page, width):
    assert page.evaluate("document.documentElement.scrollWidth") == width
