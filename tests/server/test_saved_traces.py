"""The page that `redraft generate --trace` writes."""

import json
import sys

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
    dictate,
    ending_mark,
    repeatable,
    scrub,
    user,
)
from redraft import LLM
from redraft.cli import main
from redraft.decoding import DECODERS
from redraft.server.playground import Recording


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["redraft", "generate", "--model", "tiny", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        return capsys.readouterr().out.removesuffix("\n")

    return run


def show(page, llm, prompt, **options):
    recording = Recording()
    drafts = list(recording.follow(llm.drafts(user(prompt), **options)))
    page.goto("about:blank")
    page.set_content(recording.page("model", prompt, "decoder"))
    return drafts


@pytest.mark.parametrize(
    ("prompt", "options", "ending"),
    [
        (MIA, {}, "∎"),
        ("Hello", {"max_tokens": 64}, "∎"),
        (MIA, {"stop": "gives"}, "∎ stop string"),
        (MARKUP, {"max_tokens": 9}, "∎"),
    ],
)
def test_the_last_step_is_what_was_printed(prompt, options, ending, page, generate, tmp_path):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    printed = generate(prompt, *flags, "--trace", tmp_path / "trace.html")
    page.goto((tmp_path / "trace.html").as_uri())
    drafts = list(LLM("tiny").drafts(user(prompt), **options))
    assert check_steps(page, drafts)[-1] == printed
    mark = "… cut off" if drafts[-1].result.finish_reason == "length" else ending
    assert ending_mark(page) == mark and not page.locator(".canvas .mask").count()
    assert page.locator("#prompt").text_content() == prompt
    assert page.title() == "Redraft trace" and len(page.urls) == 1


def test_characters_that_span_tokens_and_blocks_under_every_decoder(page, autoregressive_model):
    models = {False: LLM("tiny"), True: LLM(autoregressive_model)}
    for llm in models.values():
        dictate(llm, SPLIT_CHARACTERS)
    tokenizer = models[False].tokenizer
    tokens, prompt_length = tokenizer.encode(SPLIT_CHARACTERS), len(tokenizer.encode_chat(user("hi")))
    assert any(tokenizer.decode(tokens[: end - prompt_length]).endswith("\ufffd") for end in (32, 64))
    for name in sorted(DECODERS.keys() - {"entropy_bound", "reshape"}):  # which need models of their own
        llm = models[name in ("autoregressive", "speculative")]
        texts = check_steps(page, show(page, llm, "hi", decoder=repeatable(name)))
        assert texts[-1] == SPLIT_CHARACTERS and not any("\ufffd" in text for text in texts)


def test_text_that_only_begins_like_a_stop_string_is_never_left_out():
    llm, text = LLM("tiny"), "She gives 5 to Tom, and she gives 6 to Sam. " * 4
    dictate(llm, text)
    for draft in llm.drafts(user("hi"), decoder="vanilla", stop=["ives 5 to Tom, and she gives 7"]):
        assert text.startswith(str(draft).partition("░")[0])


def test_on_a_phone_in_the_dark_on_paper_by_keyboard_and_right_to_left(page):
    llm = LLM("tiny")
    page.set_viewport_size({"width": 390, "height": 720})
    dictate(llm, "שלום עולם!")
    show(page, llm, "מה שלומך?", decoder="vanilla")
    for key in ("Tab", "Tab", "End"):
        page.keyboard.press(key)
    expect(page.get_by_role("button")).to_have_text("Replay")
    check_right_to_left(page.locator("#prompt"))
    check_right_to_left(page.locator(".canvas"))
    scrub(page, 2)
    check_width(page, 390)
    check_contrast(page)
    check_print(page)


def test_a_json_trace_keeps_the_fields_of_version_1(generate, tmp_path):
    generate(MIA, "--trace", tmp_path / "trace.json")
    saved = json.loads((tmp_path / "trace.json").read_text())
    assert saved["format_version"] == 1 and saved["text"].endswith("The answer is 18.")
    assert list(saved["trace"][0]) == [
        "start", "tokens", "confidence", "committed", "revised", "remasked", "rollback", "fallback",
        "accepted", "rejected",
    ]  # fmt: skip
