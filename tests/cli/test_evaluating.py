"""eval, tune and check."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest

from redraft import LLM
from redraft.batch.journal import Journal
from redraft.decoding import parse_decoder
from redraft.evaluation import tune
from redraft.evaluation.word_problems import problems
from support import GOLDEN, edited_copy, write_rows

TINY = ["--model", "tiny"]
WORDS = ["eval", "--limit", 6, "--max-tokens", 256]


def results(name="out.json"):
    return json.loads(Path(name).read_text())


def word_problems(count, labelled=True):
    rows = [
        {"question": each.question} | ({"answer": each.answer} if labelled else {})
        for each in islice(problems("validation"), count)
    ]
    write_rows(Path("rows.jsonl"), rows)
    return rows


def test_a_sweep_gives_a_table_every_item_and_a_page(redraft):
    decoders = ["--decoder", "spd:threshold=0/0.9", "--decoder", "rdd"]
    outcome = redraft(*WORDS, *decoders, "--output", "out.json", "--report", "out.html")
    assert outcome.status == 0 and len(re.findall(r"^tiny +(spd|rdd)", outcome.out, re.MULTILINE)) == 3
    assert "Forwards are all model calls" in outcome.out
    for run in results()["runs"]:
        low, high = run["metrics"]["interval"]
        assert (
            low < run["metrics"]["accuracy"] <= high
            and run["options"]["seed"] == 0
            and "torch" in run["versions"]
        )
        assert [each["text"][:3] != "" for each in run["outcomes"]] == [True] * 6
    page = Path("out.html").read_text()
    assert page.count('id="chart"') == 1 and not re.search(r'(src|href)="[^#]', page)

    beside = redraft(*WORDS, "--model", "tiny-base", "--compare", "out.json").out
    assert beside.count("\ntiny ") == 3 and beside.count("\ntiny-base ") == 1
    assert "other questions" in redraft("eval", "--limit", 2, "--compare", "out.json").err


def test_only_tokens_before_the_end_count_and_every_forward_does(redraft):
    rows = word_problems(3)
    redraft("eval", *TINY, "--data", "rows.jsonl", "--output", "out.json")
    llm, [run] = LLM("tiny"), results()["runs"]
    answers = llm.chat([[{"role": "user", "content": row["question"]}] for row in rows])
    tokens = [len(llm.tokenizer.encode_reply(each["text"])) for each in run["outcomes"]]
    assert tokens == [each["tokens"] for each in run["outcomes"]]
    assert run["metrics"]["tokens_per_forward"] == sum(tokens) / sum(each.forwards for each in answers)
    assert run["metrics"]["tokens_per_second"] == sum(tokens) / sum(
        each["seconds"] for each in run["outcomes"]
    )


def test_an_interrupted_evaluation_resumes_without_decoding_anything_twice(redraft, monkeypatch):
    add, added = Journal.add, []

    def fails_once(journal, index, row):
        added.append(index)
        if len(added) == 9:
            raise OSError("disk full")
        add(journal, index, row)

    monkeypatch.setattr(Journal, "add", fails_once)
    command = [*WORDS, "--decoder", "spd:threshold=0/0.9", "--output", "out.json"]
    assert [redraft(*command).status for _ in range(3)] == [1, 0, 1]
    assert len(added) == 13 and [len(run["outcomes"]) for run in results()["runs"]] == [6, 6]


def test_users_text_stays_text_in_the_page(redraft):
    write_rows(Path("<b>$x$.jsonl"), [{"question": "<script>alert(1)</script> {}", "answer": "-1"}])
    model = edited_copy("sdar", Path("<i>$\\a$"))
    redraft("eval", "--model", model, "--data", "<b>$x$.jsonl", "--report", "out.html", "--max-tokens", 4)
    page = Path("out.html").read_text()
    assert "&lt;script&gt;" in page and not re.search("<(script|b|i)>", page)


def test_code_runs_only_when_asked(redraft):
    write_rows(Path("rows.jsonl"), [{"prompt": "f", "tests": ["assert f() == 1"]}])
    assert "--run-code" in redraft("eval", *TINY, "--data", "rows.jsonl").err
    assert " 0.0 " in redraft("eval", *TINY, "--data", "rows.jsonl", "--run-code", "--max-tokens", 8).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "gsm8"], "did you mean 'gsm8k'"),
        (["--task", "gsm8k", "--data", "rows.jsonl"], 'line 1: a row needs "answer"'),
        (["--data", "missing.jsonl"], "No such file"),
        (["--decoder", "spd:threshold=0/2"], "between 0 and 1"),
        (["--style", "other"], "style must be"),
        (["--output", "rows.jsonl"], "exists"),
        (["--compare", "rows.jsonl"], "not a file of eval results"),
        (["--grader", "exact"], "words has its own grader"),
        (["--workers", 2], "needs --ray"),
    ],
)
def test_bad_input(arguments, message, redraft):
    word_problems(1, labelled=False)
    outcome = redraft("eval", *TINY, "--limit", 1, *arguments)
    assert outcome.status and message in outcome.err.splitlines()[-1]


def test_a_small_moe_goes_through_lora_and_eval(redraft):
    write_rows(Path("rows.jsonl"), [{"ask": "one", "reply": "1"}, {"ask": "two", "reply": "2"}])
    data = ["--data", "rows.jsonl", "--prompt-column", "Ask", "--response-column", "reply"]
    trained = redraft(
        "train", "--model", GOLDEN / "llada2_moe", *data, "--output", "out", "--lora-rank", 16,
        "--steps", 150, "--learning-rate", 0.01,
    )  # fmt: skip
    assert trained.status == 0
    assert re.search(r"out +spd\S* +100.0", redraft("eval", "--model", "out", *data, "--max-tokens", 8).out)


@pytest.mark.parametrize("labelled", [True, False])
def test_tune_confirms_a_faster_setting_and_rejects_a_reckless_one(labelled, redraft, monkeypatch):
    monkeypatch.setattr(tune, "ANY_MODEL", ["threshold:threshold=0"])
    monkeypatch.setattr(tune, "REVISING", {"redraft": ["spd"]})
    word_problems(24, labelled)
    outcome = redraft(
        "tune", *TINY, "--data", "rows.jsonl", "--by", "forwards", "--max-loss", 9, "--max-tokens", 256
    )
    assert parse_decoder(outcome.out) == parse_decoder("spd")
    assert re.findall(r"held apart +(\w+)", outcome.err) == ["spd"]
    assert "may lose up to 25.0" in outcome.err  # no change in 12 answers proves little


def test_tune_never_offers_spd_to_a_model_without_oput(redraft, monkeypatch):
    monkeypatch.setattr(tune, "ANY_MODEL", ["threshold:threshold=0"])
    word_problems(20, labelled=False)
    outcome = redraft(
        "tune", "--model", "tiny-base", "--data", "rows.jsonl", "--max-tokens", 32, "--max-loss", 10,
        "--by", "forwards",
    )  # fmt: skip
    assert outcome.out == "speculative\n" and "spd" not in outcome.err


@pytest.mark.parametrize(
    ("change", "max_loss", "message"),
    [
        (lambda rows: [row | {"answer": 1000} for row in rows], 10, "careful decoding gets 0 of 10 right"),
        (lambda rows: rows, 1, "20 different prompts cannot show a loss of 1 points; give at least 200"),
        (lambda rows: rows[:5] * 50, 10, "5 different prompts"),
        (lambda rows: rows, 0, "between 0 and 100"),
    ],
)
def test_tune_refuses_data_that_cannot_show_the_loss(change, max_loss, message, redraft):
    write_rows(Path("rows.jsonl"), change(word_problems(20)))
    outcome = redraft("tune", *TINY, "--data", "rows.jsonl", "--max-loss", max_loss, "--max-tokens", 32)
    assert outcome.status == 1 and message in outcome.err and not outcome.out


@pytest.mark.parametrize(
    ("labelled", "text", "message"), [(True, "Yes.", "one fixed answer gets"), (False, "", "answers 0 of 20")]
)
def test_tune_refuses_a_model_that_always_says_the_same(labelled, text, message, redraft, monkeypatch):
    monkeypatch.setattr(tune, "decode", lambda job, _: ((n, {"text": text}) for n in range(len(job.rows))))
    keys = [{"answer": "yes" if n % 4 else "no"} if labelled else {} for n in range(40)]
    write_rows(Path("rows.jsonl"), [{"question": f"Is {n} odd?"} | key for n, key in enumerate(keys)])
    outcome = redraft("tune", *TINY, "--data", "rows.jsonl", "--max-loss", 10)
    assert outcome.status == 1 and message in outcome.err


@pytest.mark.parametrize("family", ["nemotron", "fast_dllm_v2", "diffusion_gemma"])
def test_eval_check_and_tune_run_on_seeded_and_uniform_models(family, redraft, monkeypatch):
    monkeypatch.setattr(tune, "ANY_MODEL", ["rdd"])
    monkeypatch.setattr(tune, "SAMPLER_SETTINGS", {"steps": (2,)})
    folder = edited_copy(family, Path("model").absolute())
    (folder / "generation_config.json").write_text('{"max_denoising_steps": 3}')
    model, brief = ["--model", folder], ["--max-tokens", 4]
    Path("rows.jsonl").write_text("".join(f'{{"question": "{n}"}}\n' for n in range(20)))
    tuned = redraft("tune", *model, *brief, "--data", "rows.jsonl", "--max-loss", 10, "--by", "forwards")
    tried = set(re.findall(r"choosing +(\w+)", tuned.err))
    assert tried == ({"entropy_bound"} if family == "diffusion_gemma" else {"rdd", "speculative"}), tuned.err
    assert (
        redraft(
            "eval", *model, *brief, "--task", "words", "--limit", 2, "--decoder", tuned.out.strip()
        ).status
        == 0
    )
    checked = redraft("check", *model).out
    assert "4 of 4 answers equal the uncached ones" in checked and "nats on" in checked


def test_check_and_the_words_task_take_tiny_unless_told_otherwise(redraft):
    assert "\ntiny " in redraft("eval", "--limit", 1).out
    assert "this is tiny" in redraft("check").err


def test_check_passes_a_model_that_revises(redraft):
    outcome = redraft("check", "tiny")
    assert outcome.status == 0 and "should be safe" in outcome.out
    assert all(part in outcome.out for part in ("<|user|> Hello<|assistant|>", "1 '<|mask|>'", "4 of 4"))


def test_check_fails_a_model_that_can_neither_fill_masks_nor_revise(redraft):
    outcome = redraft("check", GOLDEN / "dream")
    assert outcome.status == 1 and "BAD loss" in outcome.out and "do not use spd" in outcome.out
