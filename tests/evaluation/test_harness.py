import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest

from redraft.evaluation.word_problems import problems
from support import edited_copy

TASK = """
task: words
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: answer
generation_kwargs: {until: ["never"], do_sample: false, max_gen_toks: 300}
filter_list:
  - name: last
    filter: [{function: regex, regex_pattern: 'answer is (\\d+)'}, {function: take_first}]
metric_list: [{metric: exact_match}]
"""
CHOICE_TASK = """
task: openings
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: openings
doc_to_target: 1
target_delimiter: ""
metric_list: [{metric: acc}]
"""


def test_the_real_harness_scores_a_local_task(tmp_path):
    rows = [{"question": each.question, "answer": str(each.answer)} for each in islice(problems("test"), 4)]
    rows[0]["answer"] = "1000"
    for row, problem in zip(rows, problems("test"), strict=False):
        opening = problem.solution.partition("\n")[0]
        row["openings"] = [re.sub(r"\d+", lambda count: str(int(count[0]) + 1), opening), opening]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "words.yaml").write_text(TASK)
    (tmp_path / "openings.yaml").write_text(CHOICE_TASK)
    arguments = "-m redraft.evaluation.harness --model redraft --tasks words.yaml,openings.yaml"
    arguments += " --apply_chat_template --output_path out"
    arguments += " --model_args pretrained=tiny,trust_remote_code=True,mc_num=4"
    arguments += ",decoder=spd:threshold=0.5;accept=0.9"
    finished = subprocess.run(
        [sys.executable, *arguments.split()], cwd=tmp_path, capture_output=True, text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )  # fmt: skip
    assert finished.returncode == 0, finished.stderr
    [written] = tmp_path.glob("out/*/results_*.json")
    record = json.loads(written.read_text())
    assert record["results"]["words"]["exact_match,last"] == 0.75
    assert record["results"]["openings"]["acc,none"] == 1
    assert "<|assistant|>" in record["chat_template"]


@pytest.fixture
def harness_model(tmp_path):
    """The model, and the (prompt ids, max_tokens) of each request that it makes."""
    from redraft.evaluation.harness import RedraftLM

    def build(context, **arguments):
        folder = edited_copy("llada2_moe", tmp_path / "model", {"max_position_embeddings": context})
        model, made = RedraftLM(model_path=str(folder), **arguments), []
        request = model.llm.request

        def recording(ids, options):
            made.append((ids, options.max_tokens))
            return request(ids, replace(options, max_tokens=1))

        model.llm.request = recording
        return model, made

    return build


def asked(prompt, **settings):
    return SimpleNamespace(args=(prompt, {"until": ["Question:"]} | settings))


def test_a_task_that_names_no_limit_gets_the_models_own(harness_model):
    model, made = harness_model(4096)
    model.generate_until([asked("a"), asked("a", max_gen_toks=100), asked("a", max_gen_toks=8192)])
    assert [limit for _, limit in made] == [2048, 100, 4096 - len(made[2][0])]


def test_the_published_commands_names_for_the_limit_override_the_tasks(harness_model):
    model, made = harness_model(4096, gen_length=512, block_length=16, batch_size=1)
    model.generate_until([asked("a", max_gen_toks=100)])
    assert made[0][1] == 512 and model.options["block_size"] == 16


def test_an_overlong_prompt_keeps_its_end_and_the_run_goes_on(harness_model, caplog):
    model, made = harness_model(128)
    long = "a b " * 200 + "the end"
    assert len(model.generate_until([asked(long, max_gen_toks=8), asked("a", max_gen_toks=8)])) == 2
    assert made[0] == (model.llm.tokenizer.encode(long)[-120:], 8) and "cut to its last 120" in caplog.text
