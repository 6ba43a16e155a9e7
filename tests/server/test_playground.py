"""What the playground shows and offers."""

from dataclasses import dataclass
from typing import Literal

import pytest
from playwright.sync_api import expect

from pages import (
    MARKUP,
    MIA,
    SPLIT_CHARACTERS,
    check_contrast,
    check_print,
    check_right_to_left,
    check_steps,
    check_width,
    choose,
    decode,
    dictate,
    ending_mark,
    open_playground,
    repeatable,
    scrub,
    user,
    wait_for_the_end,
)
from redraft import LLM
from redraft.decoding import DECODERS, Threshold, parse_decoder
from support import GOLDEN

CAUSAL = ["autoregressive", "speculative"]
DIFFUSION = [name for name in DECODERS if name not in ("autoregressive", "entropy_bound", "reshape")]


def offered(page):
    return page.get_by_label("First decoder", exact=True).locator("option").all_text_contents()


def ask(page, prompt, limit="", stop=""):
    for field, value in [("#prompt", prompt), ("#limit", limit), ("#stop-string", stop)]:
        page.fill(field, str(value))
    decode(page)


@pytest.mark.parametrize("autoregressive", [False, True])
def test_every_decoders_steps_are_its_drafts(autoregressive, page, serve, autoregressive_model):
    server = serve(LLM(autoregressive_model if autoregressive else "tiny"))
    names = CAUSAL if autoregressive else DIFFUSION
    dictate(server.llm, SPLIT_CHARACTERS)
    open_playground(page, server)
    assert sorted(offered(page)) == sorted(names)
    for options, answer, mark in [
        ({}, SPLIT_CHARACTERS, "∎"),
        ({"stop": "がとう ✅"}, "I love pizza 🍕🎉 あり", "∎ stop string"),
        ({"max_tokens": len(server.llm.tokenizer.encode("I love pizza 🍕"))}, "I love pizza 🍕", "… cut off"),
    ]:
        for first in range(0, len(names), 2):
            pair = list(map(repeatable, names[first : first + 2]))
            choose(page, *pair)
            ask(page, "hi", options.get("max_tokens", ""), options.get("stop", ""))
            for pane, name in enumerate(pair):
                texts = check_steps(page, server.llm.drafts(user("hi"), decoder=name, **options), pane)
                assert texts[-1] == answer
                assert not any(
                    wrong in text for text in texts for wrong in ("\ufffd", "more", options.get("stop", "\0"))
                )
            scrub(page)
            assert ending_mark(page) == mark
    expect(page.locator(".outcome").first).to_contain_text("Cut off at the token limit")


def test_the_examples_show_what_their_labels_promise(page, serve):
    server = serve("tiny")
    open_playground(page, server)
    expect(page.locator("#note")).to_contain_text("toy")
    for label, mark in [
        ("With a rollback", ".reopened"),
        ("With revised tokens", ".revised"),
        ("A long one", ".token"),
    ]:
        decode(page, label)
        chat = user(page.locator("#prompt").input_value())
        answers = set()
        for pane, decoder in enumerate([None, "rdd"]):
            *_, last = drafts = list(server.llm.drafts(chat, decoder=decoder))
            answers.add(check_steps(page, drafts, pane)[-1])
            expect(page.locator(".figures").nth(pane)).to_contain_text(f"{last.forwards} forwards")
        assert page.locator(".canvas").first.locator(mark).count()
        expect(page.locator("#verdict")).to_contain_text("the same" if len(answers) == 1 else "differ")
    assert last.text.endswith("The answer is 70.")
    assert all(url.startswith(server.url) for url in page.urls)


def test_a_base_model_with_rollbacks_and_broken_bytes(page, serve):
    llm = LLM(GOLDEN / "llada", block_size=8)
    llm.tokenizer.template = None
    server, specs = serve(llm), ["saber", "rdd:factor=0.01,sensitivity=9"]
    open_playground(page, server)
    expect(page.locator("#note")).to_contain_text("no chat template")
    assert not {"spd", "redraft", "edit"} & set(offered(page))
    choose(page, *specs)
    ask(page, "The sky", 24)
    for pane, spec in enumerate(specs):
        check_steps(page, server.llm.drafts("The sky", decoder=spec, max_tokens=24), pane)
    expect(page.get_by_role("button", name="Reply")).to_have_count(0)


def test_an_empty_answer_and_markup(page, serve):
    server = serve("tiny")
    open_playground(page, server)
    dictate(server.llm, "")
    decode(page)
    check_steps(page, server.llm.drafts(user("hi")))
    expect(page.locator(".outcome").first).to_contain_text("It is empty")
    expect(page.locator(".figures").first).to_contain_text("0.0 tokens/forward 0 tokens/s")

    dictate(server.llm, MARKUP)
    choose(page, "redraft", "<img src=x>")
    ask(page, MARKUP)
    scrub(page)
    assert page.locator(".canvas").first.text_content() == MARKUP
    expect(page.locator(".pane .error").last).to_contain_text("unknown decoder '<img src=x>'")
    page.get_by_role("button", name="Reply").click()
    assert (
        page.locator("#turns dd").all_text_contents() == [MARKUP, MARKUP] and not page.locator("img").count()
    )


def test_drafts_accepted_and_rejected(page, serve, autoregressive_model):
    server, prompt = serve(LLM(autoregressive_model)), "Tom has 14 red apples and 9 pears. Sam has 3."
    dictate(server.llm, "Tom has 14 red apples and 7 plums. Sam has 3.")
    open_playground(page, server)
    expect(page.get_by_label("Second decoder", exact=True)).to_have_value("autoregressive")
    choose(page, "speculative:adaptive=false", "autoregressive")
    ask(page, prompt)
    drafts = [
        each for each in server.llm.drafts(user(prompt), decoder="speculative:adaptive=false") if each.step
    ]
    assert not any("░" in text for text in check_steps(page, drafts))
    accepted = sum(draft.step.accepted for draft in drafts)
    assert page.locator(".canvas").first.locator(".accepted").count() >= accepted - 1 > 0  # less an end token
    expect(page.locator(".figures").first).to_contain_text(f"{accepted} drafted tokens accepted")

    step, draft = next((at, each) for at, each in enumerate(drafts, 1) if "pears" in each.rejected)
    scrub(page, step)
    expect(page.locator(".tail").first).to_have_attribute("data-rejected", draft.rejected.replace("\n", "↵"))
    expect(page.locator(".status").first).to_contain_text(f"{len(draft.step.rejected)} rejected")


def test_a_conversation_goes_on_from_the_chosen_answer(page, serve):
    server = serve("tiny")
    open_playground(page, server)
    ask(page, MIA, 20)
    page.get_by_role("button", name="Reply").last.click()
    expect(page.locator("#prompt")).to_be_focused()
    [first] = server.llm.chat(user(MIA), decoder="rdd", max_tokens=20)
    ask(page, "And then?", 20)
    turns = [*user(MIA), {"role": "assistant", "content": first.text}, *user("And then?")]
    check_steps(page, server.llm.drafts(turns, max_tokens=20))

    choose(page, "spd:accept=none")
    page.get_by_label("Stop string").fill("x")
    page.reload()
    expect(page.get_by_label("First decoder", exact=True).locator("option")).to_have_count(len(DIFFUSION))
    fields = [
        page.locator(field).first.input_value() for field in ("#prompt", "#limit", "#stop-string", ".spec")
    ]
    assert fields == ["And then?", "20", "x", "spd:accept=none"]
    assert page.locator("#turns dd").all_text_contents() == [MIA, first.text]
    page.get_by_role("button", name="New conversation").click()
    expect(page.locator("#turns")).to_be_hidden()


@dataclass(frozen=True)
class Novel(Threshold):
    """Is new."""

    name = "novel"
    mood: Literal["bold", "shy"] = "bold"
    eager: bool = True
    patience: int | None = 3


def test_decoders_are_described_and_their_fields_become_controls(page, serve, monkeypatch):
    monkeypatch.setitem(DECODERS, "novel", Novel)
    open_playground(page, serve("tiny"))
    chooser = page.locator(".chooser").first
    chooser.get_by_text("Settings").click()
    for name in [*DIFFUSION, "novel"]:
        chooser.get_by_label("First decoder", exact=True).select_option(name)
        assert chooser.locator(".summary").text_content().endswith(".")
        keys = {"threshold", "adapter"} if name == "speculative" else {*vars(DECODERS[name]())}
        assert {*chooser.locator(".controls .field > span").all_text_contents()} == keys
    assert chooser.locator(".summary").text_content() == "Is new."
    chooser.get_by_label("threshold").fill("0.25")
    chooser.get_by_label("mood").select_option("shy")
    chooser.get_by_label("eager").uncheck()
    chooser.get_by_label("patience").fill("")
    decode(page)
    assert parse_decoder(page.locator(".decoder").first.text_content()) == Novel(0.25, "shy", False, None)
    expect(page.locator(".figures").first).to_contain_text("tokens/s")


def test_neither_pane_gets_the_others_work_for_free(page, serve, fed_spans):
    open_playground(page, serve("tiny"))
    choose(page, "threshold", "threshold")
    ask(page, MIA * 3, 8)
    fed = [(span.start, span.stop) for span in fed_spans]
    assert fed[0][0] == 0 and fed[: len(fed) // 2] == fed[len(fed) // 2 :]


def test_a_long_answer_is_shown_as_it_arrives_and_replayed_as_quickly(page, serve):
    server, text = serve("tiny"), "One more line.\n" * 40
    dictate(server.llm, text)
    page.clock.install(time=0)
    open_playground(page, server)
    page.clock.pause_at(3600)
    choose(page, "vanilla")
    decode(page)
    canvas = page.locator(".canvas").first
    assert int(page.get_by_label("Step", exact=True).get_attribute("max")) > 200
    for _ in range(2):
        page.clock.run_for(500)
        assert canvas.text_content() != text
        took = 1000 * page.evaluate("panes[0].seconds")
        page.clock.run_for(round(max(took, 2000)) - 400)
        assert canvas.text_content() == text
        assert canvas.evaluate("(node) => node.scrollHeight - node.scrollTop - node.clientHeight") < 2
        page.get_by_role("button", name="Replay").click()


def test_on_a_phone_in_the_dark_on_paper_and_right_to_left(page, serve):
    server = serve("tiny")
    page.set_viewport_size({"width": 390, "height": 720})
    open_playground(page, server)
    decode(page, "A long one")
    scrub(page, 3)
    page.locator("#results").evaluate("(results) => results.scrollIntoView()")
    expect(page.get_by_label("Step", exact=True)).to_be_in_viewport()
    for canvas in page.locator(".canvas").all():
        expect(canvas).to_be_in_viewport(ratio=0.99)
        expect(canvas.locator(".mask").first).to_be_in_viewport()
    page.get_by_text("Settings").first.click()
    check_width(page, 390)
    check_contrast(page)
    check_print(page)
    expect(page.locator("#asked")).to_be_visible()

    page.emulate_media(media="screen")
    dictate(server.llm, "שלום עולם!")
    ask(page, "מה שלומך?")
    scrub(page)
    check_right_to_left(page.locator(".canvas").first)
    expect(page.locator("#prompt")).to_have_css("direction", "rtl")


def test_by_keyboard_alone(page, serve):
    open_playground(page, serve("tiny"))

    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab never reaches {selector}")

    tab_to(".chooser select")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowUp")
    tab_to("#run")
    page.keyboard.press("Enter")
    wait_for_the_end(page)
    expect(page.locator(".decoder").first).to_have_text("redraft")
    tab_to("[type=range]")
    for key in ("End", "Home", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".status").first).to_contain_text("Step 2")
    tab_to(".canvas")
    tab_to(".reply")
