"""The playground when a run is interrupted, refused or changed under way."""

import json

import jsonschema
from playwright.sync_api import expect

from pages import (
    check_width,
    choose,
    decode,
    ending_mark,
    hold_forwards,
    open_playground,
    scrub,
    wait_for_the_end,
)


def alerts(page):
    return page.get_by_role("alert").filter(visible=True)


def start_and_hold(page, server):
    """Starts a run, and lets it take a few steps."""
    permits = hold_forwards(server)
    open_playground(page, server)
    choose(page, "vanilla", "threshold")
    page.get_by_label("Max tokens").fill("20")
    page.get_by_role("button", name="Decode").click()
    permits.release(4)
    expect(page.locator(".status").first).to_contain_text("Step")
    return permits


def test_answers_keep_the_settings_that_they_were_asked_with(page, serve):
    permits = start_and_hold(page, serve("tiny"))
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_label("Max tokens").fill("5")
    page.get_by_label("Second decoder", exact=True).select_option("spd")
    permits.release(1000)
    wait_for_the_end(page)
    expect(page.locator(".decoder")).to_have_text(
        ["vanilla · at most 20 tokens", "threshold · at most 20 tokens"]
    )
    expect(page.locator(".figures span:first-child")).to_have_text(["20 tokens"] * 2)
    expect(page.locator("#stale")).to_be_visible()


def test_stop_marks_the_answer_and_keeps_the_focus(page, serve):
    permits = start_and_hold(page, serve("tiny"))
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.get_by_role("button", name="Decode")).to_be_focused()
    expect(page.get_by_role("status").first).to_contain_text("Stopped")
    scrub(page)
    assert ending_mark(page) == "… stopped" and not alerts(page).count()

    permits.release(1000)
    decode(page)
    expect(page.locator(".outcome")).to_contain_text(["Cut off"] * 2)


def test_a_server_that_dies_in_mid_answer_and_stays_away(page, serve):
    server = serve("tiny")
    permits = start_and_hold(page, server)
    server.uvicorn.should_exit = True
    for connection in list(server.uvicorn.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    expect(alerts(page).first).to_contain_text(
        "connection was lost before the answer ended. Check that redraft serve"
    )
    permits.release(1000)
    wait_for_the_end(page)
    scrub(page)
    assert ending_mark(page) == "… unfinished"

    server.thread.join()
    decode(page)
    expect(alerts(page).first).to_contain_text("cannot be reached. Check that redraft serve is still running")


def test_each_refusal_says_what_to_do(page, serve):
    open_playground(page, serve("tiny"))
    html, busy = {"content_type": "text/html", "body": "<h1>Oops</h1>"}, {"message": "", "code": "queue_full"}
    for path, reply, advice in [
        ("playground.json", html | {"status": 502}, "such as a proxy, answered with status 502. Check"),
        ("v1/chat/completions", html | {"status": 502}, "such as a proxy, answered with status 502. Check"),
        ("v1/chat/completions", html, "such as a proxy, answered with status 200. Check"),
        ("v1/chat/completions", {"status": 429, "json": {"error": busy}}, "busy. Wait a moment"),
    ]:
        page.route(f"**/{path}", lambda route, _, reply=reply: route.fulfill(**reply))
        decode(page)
        expect(alerts(page).first).to_contain_text(advice)
        page.unroute(f"**/{path}")

    page.get_by_label("Max tokens").fill("5000")
    decode(page)
    expect(alerts(page).first).to_contain_text("lower Max tokens")
    page.get_by_label("Max tokens").fill("")
    page.locator("#prompt").fill("apples " * 1100)
    decode(page)
    assert alerts(page).first.text_content().endswith("shorten the prompt")


def test_the_api_key(page, serve):
    open_playground(page, serve("tiny", api_key="secret"))
    key = page.get_by_label("API key")
    expect(alerts(page)).to_contain_text("needs an API key")
    for wrong, problem in [("ключ", "cannot be sent"), ("wrong", "was refused")]:
        key.fill(wrong)
        key.blur()
        expect(alerts(page)).to_contain_text(problem)
        expect(key).to_be_focused()

    for chooser, spec in zip(page.locator(".chooser").all(), ["spd", "factor:factor=2"], strict=True):
        chooser.get_by_text("Settings").click()
        chooser.get_by_role("textbox").fill(spec)
    key.fill("secret")
    page.get_by_role("button", name="Decode").click(delay=200)  # time enough for the page to shift under it
    expect(page.locator(".decoder")).to_have_text(["spd", "factor:factor=2"])
    expect(page.locator(".figures")).to_contain_text(["tokens/s"] * 2)
    assert not alerts(page).count() and "secret" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_json_schema_shapes_both_answers_and_a_bad_one_says_what_to_do(page, serve):
    page.set_viewport_size({"width": 390, "height": 800})
    open_playground(page, serve("tiny"))
    page.get_by_text("JSON schema (optional)").click()
    box = page.get_by_label("JSON schema", exact=True)
    box.fill("{oops")
    decode(page)
    expect(alerts(page)).to_contain_text("Correct it, or empty its box")
    expect(box).to_be_focused()
    box.fill('{"type": "array", "uniqueItems": true}')
    decode(page)
    expect(alerts(page).first).to_contain_text("uniqueItems")

    page.get_by_role("button", name="Fill in a schema").click()
    page.reload()
    schema = json.loads(box.input_value())
    decode(page)
    scrub(page)
    expect(page.locator(".decoder")).to_contain_text(["JSON schema"] * 2)
    answers = page.locator(".canvas").all_text_contents()
    assert len(answers) == 2 and not alerts(page).count()
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
    check_width(page, 390)
