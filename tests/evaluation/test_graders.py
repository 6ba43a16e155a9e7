"""Users' own answers: which grader a column gets, and what that grader makes of a text."""

import pytest

from redraft import RedraftError
from redraft.data.rows import Row
from redraft.evaluation.items import AnswerColumn

REFUNDS = "Refunds are paid within 30 days of the return"


def items_of(answers, grader=None, question="?", **fields):
    rows = [Row({"question": question, "answer": answer} | fields, "here") for answer in answers]
    return list(map(AnswerColumn(rows, grader).item, rows))


# (a column, its grader, texts that give its first answer, texts that do not)
COLUMNS = [
    (
        ["Paris"],
        "contains",
        [
            "The capital of France is Paris.",
            "paris",
            "**Paris**, not Lyon",
            "It is not Lyon but Paris.",
            "Paris is not only the capital.",
            "The city that isn't Lyon is Paris",
            "Paris's the one",
        ],
        [
            "Paris is not the capital; Lyon is",
            "It isn't Paris.",
            "Paris or Lyon",
            "Lyon is larger than Paris",
            "A Parisian suburb",
            "The answer is Lyon. Paris is larger.",
            "I don't think that it is Paris",
            "<think>Paris, maybe</think>Lyon",
            "<think>It may be Paris, but",
            "Paris? No, Lyon.",
        ],
    ),
    (
        ["Jane Austen", "42"],
        "contains",
        ["It was written by Jane Austen in 1813."],
        ["Jane Eyre", "It was not written by Jane Austen"],
    ),
    (["J. K. Rowling"], "contains", ["The answer is J. K. Rowling."], ["Rowan"]),
    (["The Beatles"], "contains", ["Beatles"], ["The Who"]),
    (["São Paulo"], "contains", ["It is Sao Paulo."], ["Paulo"]),
    (["C++", "Go"], "contains", ["It is written in C++."], ["It is written in C.", "C#"]),
    (["北京"], "contains", ["中国的首都是北京。"], ["首都不是北京", "上海"]),
    (["ירושלים"], "contains", ["הבירה היא ירושלים."], ["חיפה"]),
    (["(555) 123-4567"], "contains", ["Call (555) 123-4567."], ["555"]),
    (["5 million"], "contains", ["About 5 million people"], ["5", "2.5 million"]),
    (
        ["2024-03-05"],
        "contains",
        ["It was signed on 2024-03-05.", "On March 5th, 2024", "5 March 2024"],
        ["2024-03-06", "In 2024"],
    ),
    (["1813", "Paris"], "contains", ["In 1813, when she was 37."], ["1813 + 5 = 1818", "18130"]),
    (
        ["B"],
        "choice",
        [
            "B) Paris",
            "The correct option is (B).",
            "B",
            "(b)",
            "**B**",
            "Answer: B\nA is 2 km off.",
            r"\boxed{\text{B}}",
            "A good guess is B.",
            "I think it's B, not C.",
            "A) Lyon\nB) Paris\nThe best choice is B",
            "b. Paris",
            "Whether by size or by rank, it must be B.",
        ],
        [
            "A) Lyon",
            "B or C",
            "(B) or (C)",
            "It is not B.",
            "Because",
            "A) Lyon\nB) Paris",
            "B is wrong, so C.",
        ],
    ),
    (
        ["A", "C"],
        "choice",
        ["A", "A is correct.", "It is (A) Lyon", "The answer is A because of it"],
        ["A city in France", "A good guess is B."],
    ),
    (["B) Paris", "A) Rome"], "choice", ["B"], ["A"]),
    (
        ["yes"],
        "label",
        [
            "Yes, 7 is prime.",
            "YES",
            "There is no doubt: yes.",
            "Yes it is, and there is no other factor.",
            "True",
        ],
        ["No, 7 is not prime.", "Yes or no", "Yesterday", "No. Some say yes."],
    ),
    (
        ["No", "Yes"],
        "label",
        ["No, it is not.", "No it isn't", "9 = 3 * 3, so the answer is no."],
        ["I have no idea", "Not sure"],
    ),
    ([False, True], "label", ["That is false.", "No."], ["True", "It is not false"]),
    (
        ["positive"],
        "label",
        ["Sentiment: positive", "It is positive, not negative.", "Positive. One remark is negative."],
        [
            "Sentiment: negative",
            "It is not positive.",
            "positive or negative",
            "Negative, despite a positive start.",
        ],
    ),
    (["spam", "not spam"] * 2, "label", ["This is spam."], ["This is not spam.", "It isn't spam"]),
    (["not_spam", "spam"] * 2, "label", ["This is not spam."], ["spam"]),
    (
        [REFUNDS],
        "overlap",
        [REFUNDS, "Thanks for asking. Refunds are paid within 30 days of your return. Have a good day!"],
        [
            "We never refund anything after 30",
            REFUNDS.replace("30", "60"),
            REFUNDS.replace("are", "are not"),
            "30",
        ],
    ),
    ([42, 7.5], "number", ["It is 42.", "42.0"], ["420", "42 or 43 is the answer: neither"]),
    (
        ["12 apples", "$5", "3 kg", "50%"],
        "number",
        ["12", "There are twelve."],
        ["13 apples", "twelve hundred"],
    ),
    (["1"], "number", ["One."], ["I do not know which one"]),
    (["007"], "number", ["7"], ["70"]),
    (["3 + 4 = 7\nSo 7 are left", "Half is 4.\n#### 4", "The answer is 18."], "number", ["7"], ["3"]),
    ([r"\frac{1}{2}", "3", "x^2"], "math", ["0.5", r"It comes to $\dfrac12$."], ["2"]),
    (['{"a": 1, "b": [2]}'], "exact", ['```json\n{"b":[2],"a":1}\n```'], ['{"a": 1}']),
]


@pytest.mark.parametrize(
    ("column", "grader", "right", "wrong"), COLUMNS, ids=[str(each[0][0]) for each in COLUMNS]
)
def test_a_column_gets_the_grader_that_fits_it(column, grader, right, wrong):
    item = items_of(column)[0]
    assert item.grader.name == grader
    assert [text for text in [*right, item.solution] if not item.answered_by(text)] == []
    assert [text for text in [*wrong, ""] if item.answered_by(text)] == []


@pytest.mark.parametrize(
    ("column", "grader", "message"),
    [
        (["Paris", REFUNDS], None, "no grader fits answers that run from 'Paris' to 9 words"),
        (["An essay goes on. " * 40], None, "no grader fits answers that run to 160 words"),
        (["def f():\n    return 1"], None, 'give each row "tests"'),
        (["SELECT name FROM users"], None, "answers that are code"),
        ([*range(20), "N/A"], None, "numbers but for 'N/A'"),
        (["Paris"], "number", "'Paris' is not a number"),
        (["Paris"], "choice", "not an option's letter"),
        (["Paris"], "code", 'needs "tests"'),
        (["Paris"], "contain", "did you mean 'contains'"),
        (["Paris"], "missing.py:grade", "cannot load the grader"),
    ],
)
def test_a_column_that_no_grader_fits_is_refused(column, grader, message):
    with pytest.raises(RedraftError, match=message):
        items_of(column, grader)


def test_a_named_grader_overrules_the_column():
    [item] = items_of(["Paris"], "exact")
    assert item.answered_by(" paris.") and not item.answered_by("It is Paris")


def test_a_denial_is_the_answer_to_a_question_that_asks_for_one():
    [item] = items_of(["Venus"], question="Which planet doesn't have a moon?")
    assert item.answered_by("Venus does not have a moon.")


@pytest.mark.parametrize("column", [["Paris", "Lyon"], [1, 0], [2, 3], ["B", "A"]])
def test_an_option_may_be_given_by_its_words_its_place_or_its_letter(column):
    item = items_of(column, choices=["Lyon", "Paris", "Nice"])[0]
    assert (item.grader.name, item.answer) == ("choice", "B")
    assert item.answered_by("It is Paris.") and item.answered_by("B") and not item.answered_by("Nice")


def test_places_that_could_count_from_0_or_from_1_are_refused():
    with pytest.raises(RedraftError, match="from 0 or 1"):
        items_of([1, 2], choices=["Lyon", "Paris", "Nice"])


def test_a_users_own_function(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def backwards(text, expected): return text[::-1], text[::-1] == expected\n"
        "def scored(text, expected): return 0.7\n"
        "def broken(text, expected): return 1 / 0\n"
    )
    backwards, scored, broken = (
        items_of(["abc"], f"{tmp_path}/mine.py:{name}")[0] for name in ("backwards", "scored", "broken")
    )
    assert backwards.grader.name == "mine.py:backwards" and backwards.verdict("cba") == ("abc", True)
    assert items_of(["abc"], "operator:eq")[0].verdict("abd") == (None, False)
    for item, message in ((scored, "returned 0.7"), (broken, "raised ZeroDivisionError")):
        with pytest.raises(RedraftError, match=message):
            item.verdict("abc")
