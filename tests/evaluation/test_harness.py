import json
import os
import subprocess
import sys
from itertools import islice

from redraft.evaluation.word_problems import problems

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


def test_the_real_harness_scores_a_local_task(tmp_path):
    rows = [{"question": each.question, "answer": str(each.answer)} for each in islice(problems("test"), 4)]
    rows[0]["answer"] = "1000"
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "words.yaml").write_text(TASK)
    arguments = "-m redraft.evaluation.harness --model redraft --tasks words.yaml --apply_chat_template"
    arguments += " --output_path out --model_args decoder=spd:threshold=0.5;accept=0.9"
    finished = subprocess.run(
        [sys.executable, *arguments.split()], cwd=tmp_path, capture_output=True, text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )  # fmt: skip
    assert finished.returncode == 0, finished.stderr
    [written] = tmp_path.glob("out/*/results_*.json")
    record = json.loads(written.read_text())
    assert record["results"]["words"]["exact_match,last"] == 0.75
    assert "<|assistant|>" in record["chat_template"]
