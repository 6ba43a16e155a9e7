"""How questions are asked: worked examples, where an answer ends, and how long it may be."""

import numpy as np
import pytest

from redraft import LLM, Options
from redraft.decoding import parse_decoder
from redraft.engine.output import Output
from redraft.evaluation.runs import Evaluation
from redraft.evaluation.tasks import EvalConfig
from support import blank_canvas, edited_copy, golden_llm, run_scripted, write_rows

ROWS = {
    "own": lambda n: {"question": f"What is {n}?", "answer": n},
    "gsm8k": lambda n: {"question": f"What is {n}?", "answer": f"#### {n}"},
    "asdiv": lambda n: {"body": "Count.", "question": f"What is {n}?", "answer": n},
    "math500": lambda n: {"problem": f"What is {n}?", "solution": rf"\boxed{{{n}}}"},
    "mbpp": lambda n: {
        "prompt": f"Return {n}.",
        "code": f"def f(): return {n}",
        "test_list": [f"assert f() == {n}"],
    },
}


@pytest.fixture
def config(tmp_path):
    def build(task, rows=None, **settings):
        write_rows(tmp_path / "rows.jsonl", rows or map(ROWS[task], (1, 2, 3)))
        return EvalConfig(task, str(tmp_path / "rows.jsonl"), run_code=True, **settings)

    return build


@pytest.mark.parametrize("style", ["dmax", "rdd"])
@pytest.mark.parametrize("task", ROWS)
def test_a_base_model_is_stopped_before_the_question_that_it_invents(task, style, config):
    [row, _], [item, _] = config(task, style=style, raw=True, shots=1).questions()
    [longer], [third] = config(task, style=style, raw=True, shots=2).questions()
    # A perfect base model continues the first prompt as the second goes on.
    run_on = longer.prompt().removeprefix(row.prompt()) + config(task, style=style).wording.shown.format(
        third.solution
    )
    llm = golden_llm("sdar")
    output = Output(llm.tokenizer, (), config(task, style=style, raw=True, shots=1).wording.stops, 10_000)
    output.extend(llm.tokenizer.encode_reply(run_on))
    assert "3" in run_on and "3" not in output.text and item.answered_by(output.text)


def test_worked_examples_go_into_a_conversations_last_message(config):
    rows = [ROWS["own"](n) | {"system": "Be brief."} for n in (1, 2)]
    [row], _ = config("own", rows, shots=1).questions()
    assert [each["content"] for each in row.question()] == ["Be brief.", "What is 1?\n1\n\nWhat is 2?"]


def test_the_limit_does_not_change_the_grader(config):
    rows = [{"question": "?", "answer": answer} for answer in ("42", "Paris", "Rome")]
    assert config("own", rows, limit=1).questions().items[0].grader.name == "contains"


@pytest.mark.parametrize(
    ("task", "style", "given", "limit"),
    [
        ("gsm8k", "dmax", None, 2048),
        ("mbpp", "dmax", None, 2048),
        ("gsm8k", "dmax", 512, 512),
        ("gsm8k", "rdd", None, 256),
        ("own", "dmax", None, 256),
    ],
)
def test_a_bidirectional_model_gets_the_papers_limit(task, style, given, limit, config, tmp_path):
    llm = LLM(edited_copy("llada", tmp_path / "model", {"max_sequence_length": 4096}), kv_tokens=4096)
    asked = config(task, style=style, shots=0)
    job = Evaluation(llm, asked, asked.questions(), [], Options(max_tokens=given), {}).job
    assert llm.request(job.prompts[0], job.options).output.limit == limit


def test_the_papers_limit_shrinks_to_a_short_context(config):
    llm, asked = golden_llm("dream"), config("gsm8k")
    job = Evaluation(llm, asked, asked.questions(), [], Options(), {}).job
    assert job.options.max_tokens == llm.config.context - max(map(len, job.prompts))


@pytest.mark.parametrize(
    "rule", ["vanilla:steps=4", "threshold:threshold=0.8", "factor", "hierarchical", "entropy"]
)
def test_held_back_end_tokens_are_committed_last(rule):
    def decoded(spec):
        canvas = blank_canvas(1, stop_ids=[0])

        def script(step, positions):
            """Sure of an early end until it has seen the answer's first word."""
            is_end = positions > (2 if canvas.masked[2] else 4)
            return np.where(is_end, 0, 7), np.where(is_end, 0.99, 0.85)

        run_scripted(parse_decoder(spec), canvas, script)
        return canvas.tokens[2:].tolist()

    held = f"{rule}{',' if ':' in rule else ':'}hold_eos=true"
    assert decoded(rule) == [7, 0, 0, 0] and decoded(held) == [7, 7, 7, 0]
    assert str(parse_decoder(held)) == f"{parse_decoder(rule)},hold_eos=true"
