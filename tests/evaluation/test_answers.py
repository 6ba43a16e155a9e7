import sys

import pytest

from redraft.data.rows import Row
from redraft.evaluation import items
from redraft.evaluation.answers import final_answer, same_answer, same_mathematics


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("So she makes $1,000.00.", "1000", "1"),
        ("It is 1000.", "1,000", "100"),
        ("The answer is 18 dollars over 7 days.", "18", "7"),
        ("**Answer:** 18 dollars in 7 days", "18", "7"),
        ("The answer is 5. No, the answer is 6.", "6", "5"),
        ("The answer is 3 + 4 = 7.", "7", "3"),
        ("The final answer is:\n\n42", "42", "4"),
        ("Answer: Tom has 3 bags. Each has 4, so 12", "12", "3"),
        ("#### 1. Find the cost\nIt costs 30", "30", "1"),
        ("2 + 2 = 4\n#### -4", "-4", "4"),
        ("That leaves 20-8", "8", "-8"),
        (r"\boxed{3} is wrong, so \boxed{\text{12 eggs}} in 2 days", "12", "2"),
        (r"\boxed{\$32,\!348}", "32348", "32"),
        (r"\boxed{\frac{1}{2}}", "0.5", "1"),
        (r"The answer is $3\sqrt{2}$.", r"\sqrt{18}", "3"),
        ("The answer is 2.5%", "5/2", "25"),
        ("The answer is 3:30 PM.", "3:30 p.m.", "3"),
        ("The answer is 6 cm and 15 cm.", "6; 15", "6; 16"),
        ("The answer is Mrs. Hilt.", "Mrs. Hilt", "Mrs. Smith"),
        ("Answer: No, she cannot", "No", "Yes"),
        ("Answer: not enough", "not enough", "No"),
        ("答案\n北京", "北京", "上海"),
    ],
)
def test_a_text_commits_to_one_answer(text, right, wrong):
    assert same_answer(final_answer(text), right)
    assert not same_answer(final_answer(text), wrong)


@pytest.mark.parametrize(
    "text",
    ["", "  ", "The answer is 18 or 20.", r"\boxed{18, 20}", r"\boxed{}", "18/0", "The answer is not 18."],
)
def test_no_answer_and_a_choice_of_answers_are_wrong(text):
    assert not same_answer(final_answer(text), "18")


@pytest.mark.parametrize(
    ("given", "right", "same"),
    [
        (r"\dfrac{4}{3}", r"\frac43", True),
        ("0.35625", ".35625", True),
        ("90", r"90^\circ", True),
        ("5", "x=5", True),
        ("(1, 2)", "(12)", False),
        ("(2,1)", "(1,2)", False),
        ("2x-1", "2x+1", False),
        ("[1,2)", "(1,2)", False),
    ],
)
def test_mathematics(given, right, same):
    assert same_mathematics(given, right) == same


@pytest.mark.parametrize(
    "text",
    [
        "So the answer is:\n\\[\n72\n\\]",
        "So the answer is:\n$$\n72\n$$",
        "The answer is\n\\[\n48 + 24\n= 72\n\\]\nover 2 months.",
        "The answer is:\n```\n72\n```",
        "The answer is 72.\nThis answer is consistent with the problem.",
        "The answer is 72. This answer is consistent with all 3 conditions.",
        "The answer is 72. I hope my answer is of use!",
        "48 + 24 = 72, so the answer is correct.",
        "Answer: 72\n\nExplanation: she sold 48 and 24 in 2 months.",
        "### Final Answer\n\n72 clips in 2 months",
        "ANSWER: 72 in 2 months",
        "<answer>72</answer> after 2 steps",
        "The answer is 72, since half of 48 is 48 / 2 = 24.",
        "The answer is 72 (May gave 48 / 2 = 24).",
        r"The final answer is \(72\). I hope it is correct.",
        "She sold **72 clips** over 2 months.",
        "She sold 72 out of 100.",
        "Answer: 1. Halve 48.\n2. Add them to get 72.",
        r"<think>Perhaps \boxed{96}.</think>She sold 72.",
    ],
)
def test_gsm8k_answers_as_models_write_them(text):
    item = items.gsm8k(Row({"question": "?", "answer": "#### 72"}, "here"))
    assert item.verdict(text) == ("72", True)
    assert not item.answered_by(text.replace("72", "71"))


def test_words_are_no_number_and_need_no_algebra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert not same_answer("I do not know", "0")
