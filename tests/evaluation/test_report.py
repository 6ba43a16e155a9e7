"""The page of `redraft eval --report`, in a browser."""

import copy
import re
from functools import cache
from itertools import combinations

import pytest
from playwright.sync_api import expect

from pages import MARKUP, check_contrast, check_right_to_left, check_width
from redraft import LLM, Options
from redraft.evaluation import report
from redraft.evaluation.metrics import summarise
from redraft.evaluation.results import results_of
from redraft.evaluation.runs import Evaluation
from redraft.evaluation.tasks import EvalConfig
from support import write_rows

SWEEP = "threshold:threshold=0.3/0.9"
CODE = "What does this print?\nfor n in range(2):\n    print(n)"
HEBREW = "כמה תפוחים נשארו?"


@cache
def evaluated(config, max_tokens=256, spec=SWEEP, quantize=None, cache=None):
    questions, options = config.questions(), Options(max_tokens=max_tokens, cache=cache)
    runs = Evaluation(LLM("tiny", quantize=quantize), config, questions, [spec], options, {}).run()
    return results_of(config, questions.items, runs, "tiny")


@pytest.fixture
def forty():
    return copy.deepcopy(evaluated(EvalConfig("words", limit=40)))


@pytest.fixture
def show(page, tmp_path):
    def open_report(results):
        path = tmp_path / "report.html"
        path.write_text(report.page(results), encoding="utf-8")
        page.goto(path.as_uri())
        expect(page.get_by_role("status")).not_to_be_empty()
        assert set(page.urls) == {path.as_uri()}

    return open_report


def shown_numbers(page):
    return [int(text.split()[-1]) for text in page.locator(".item:visible h3").all_text_contents()]


def numbers_where(results, wanted):
    verdicts = zip(*([each["correct"] for each in run["outcomes"]] for run in results["runs"]), strict=True)
    return [number for number, each in enumerate(verdicts, 1) if wanted(*each)]


def test_every_wrong_answer_is_there_with_what_was_expected_and_extracted(page, show, forty):
    show(forty)
    page.get_by_label("Wrong under").select_option("1")
    wrong = numbers_where(forty, lambda bold, careful: not bold)
    assert shown_numbers(page) == wrong and len(wrong) > 5
    expect(page.get_by_role("status")).to_have_text(f"{len(wrong)} of 40 questions.")
    item, outcome = page.locator(".item:visible").first, forty["runs"][0]["outcomes"][wrong[0] - 1]
    parts = [
        item.locator(part).first.text_content() for part in (".question", ".expected", ".extracted", ".reply")
    ]
    assert parts == [
        forty["questions"][wrong[0] - 1],
        outcome["expected"],
        outcome["extracted"],
        outcome["text"],
    ]


def test_the_keyboard_leads_from_the_cost_of_speed_to_the_answers_that_it_lost(page, show, forty):
    show(forty)
    lost = numbers_where(forty, lambda bold, careful: careful and not bold)
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name=f"{len(lost)} lost by setting 1")).to_be_focused()
    page.keyboard.press("Enter")
    assert shown_numbers(page) == lost
    assert page.locator(".item:visible").first.locator("strong").all_text_contents() == ["Wrong", "Right"]
    page.keyboard.press("Tab")
    expect(page.get_by_label("Show")).to_be_focused()


def test_cut_off_answers_are_counted_and_marked(page, show):
    results = evaluated(EvalConfig("words", limit=6), max_tokens=64)
    show(results)
    cut = [run["metrics"]["unfinished"] for run in results["runs"]]
    expect(page.get_by_text(f"{sum(cut)} answers were cut off by --max-tokens")).to_be_visible()
    assert [int(text) for text in page.locator('[data-heading="Cut off"]').all_text_contents()] == cut
    page.get_by_label("Show").select_option("cut")
    expect(page.locator(".item:visible").first).to_contain_text("Wrong, cut off")


def test_runs_that_differ_in_quantisation_or_cache_are_told_apart(page, show):
    variants = [{}, {"quantize": "int8"}, {"cache": "none"}]
    each = [evaluated(EvalConfig("words", limit=1), 8, "spd", **variant) for variant in variants]
    show(each[0] | {"runs": [results["runs"][0] for results in each]})
    names = [name.partition(",")[0] for name in page.locator("#metrics th bdi").all_text_contents()]
    assert names == ["tiny", "tiny quantize=int8", "tiny cache=none"]
    assert "1 question." in page.inner_text("main") and "1 questions" not in page.inner_text("main")


def test_points_are_named_and_aup_and_every_metric_are_explained(page, show, forty):
    forty["runs"] = [run | {"model": "_latest 🍕"} for run in forty["runs"]]
    show(forty)
    assert page.locator(".labels text:visible").all_text_contents() == [
        "2: threshold=0.9",
        "1: threshold=0.3",
    ]
    expect(page.locator("#legend li")).to_have_text(
        re.compile(rf"_latest 🍕, {SWEEP} \(settings 1, 2\): AUP\s\d+")
    )
    headings = [text.strip() for text in page.locator("#metrics thead th").all_text_contents()[1:]]
    assert {*headings, "AUP"} <= set(page.locator("dt").all_text_contents())


def test_questions_appear_as_they_were_written(page, show, tmp_path):
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    rows = [{"question": each} for each in (CODE, HEBREW, MARKUP)] + [{"messages": chat}]
    write_rows(tmp_path / "rows.jsonl", [row | {"answer": "1"} for row in rows])
    show(evaluated(EvalConfig("own", str(tmp_path / "rows.jsonl")), 4))
    assert page.locator(".question").all_inner_texts() == [CODE, HEBREW, MARKUP, "Be brief.", "Hi"]
    assert page.locator(".role").all_text_contents() == ["system", "user"]
    assert page.title() == "Redraft: rows.jsonl"
    check_right_to_left(page.locator(".question").nth(1))


def test_a_phone_needs_no_sideways_scrolling_and_crowded_labels_stay_apart(page, show, forty):
    forty["runs"] = [run | {"model": f"{'long' * 20}{n}"} for n in range(3) for run in forty["runs"]]
    page.set_viewport_size({"width": 390, "height": 720})
    show(forty)
    check_width(page, 390)
    boxes = [label.bounding_box() for label in page.locator(".labels text:visible").all()]
    assert (
        len(boxes) == 6
        and min(box["height"] for box in [*boxes, page.locator("#legend svg").first.bounding_box()]) > 12
    )
    assert all(abs(a["x"] - b["x"]) > 7 or abs(a["y"] - b["y"]) > 12 for a, b in combinations(boxes, 2))


def test_both_colour_schemes_are_readable(page, show, forty):
    forty["runs"] = [run | {"model": str(n)} for n in range(6) for run in forty["runs"]]  # every colour
    show(forty)
    check_contrast(page)


def test_a4_paper_holds_the_whole_table_and_every_question_that_matches(page, show, forty):
    page.set_viewport_size({"width": 718, "height": 1047})  # A4, less margins of 1 cm
    page.emulate_media(media="print", color_scheme="dark")
    show(forty)
    check_width(page, 718)
    assert page.locator("td, th").evaluate_all(
        "cells => cells.every((cell) => cell.scrollWidth <= cell.clientWidth)"
    )
    expect(page.locator("#metrics thead th").last).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    assert shown_numbers(page) == list(range(1, 41))


def test_of_5000_questions_only_a_page_is_laid_out(page, show, forty):
    forty["questions"] = [f"{question} ({n})" for n, question in enumerate(forty["questions"] * 125, 1)]
    for run in forty["runs"]:
        run["outcomes"] *= 125
        run["metrics"] = summarise(run["outcomes"])
    show(forty)
    laid_out = """[...document.querySelectorAll(".item h3")]
      .filter((heading) => heading.checkVisibility()).map((heading) => heading.textContent)"""
    page.locator("#next").click()
    assert page.evaluate(laid_out) == [f"Question {n}" for n in range(26, 51)]
    page.locator("#search").fill("(4999)")
    assert page.evaluate(laid_out) == ["Question 4999"]
