import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from redraft import LLM
from redraft.batch.journal import Journal
from redraft.cli.live import printable
from redraft.cli.progress import progress_bar
from redraft.engine.engine import Engine
from support import GOLDEN, write_rows

QUESTION = "Mia has 14 apples. She buys 9 more. Then she gives 5 to Tom. How many apples does she have now?"
SMALL = ["--model", GOLDEN / "sdar", "--max-tokens", 8]


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_pipe_gets_the_text_alone(redraft):
    [expected] = LLM("tiny").chat([{"role": "user", "content": QUESTION}])
    command = ["generate", "--model", "tiny"]
    for outcome in (redraft(*command, QUESTION), redraft(*command, stdin=QUESTION.encode() + b"\r\n")):
        assert outcome == (0, expected.text + "\n", "")


def test_raw_rows_may_hold_token_ids(redraft, tmp_path):
    prompts = [[5, 6, 7], "hello"]
    write_rows(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    assert redraft("generate", *SMALL, "--raw", "--input", "in.jsonl", "--output", "out.jsonl")[0] == 0
    expected = [each.text for each in LLM(GOLDEN / "sdar").generate(prompts, max_tokens=8)]
    assert [row["text"] for row in read_rows(tmp_path / "out.jsonl")] == expected
    write_rows(tmp_path / "in.jsonl", [{"prompt": [5, 10**6]}])
    assert "line 1: token ids must be" in redraft("generate", *SMALL, "--raw", "--input", "in.jsonl")[2]


def test_a_terminal_gets_the_live_draft_and_then_the_answer():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "redraft", "generate", QUESTION, "--model=tiny", "--decoder=vanilla"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert process.returncode == 0
    assert "░" in screen.decode() and b"The answer is 18." in screen and b"tokens/s" in screen


def test_a_models_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\x9b\tb\r\n") == "a\ufffd[2J\ufffd\tb\n"


def test_json_raw_and_trace(redraft, tmp_path):
    outcome = redraft("generate", "hello", *SMALL, "--json", "--raw", "--trace", "trace.json")
    [expected] = LLM(GOLDEN / "sdar").generate(["hello"], max_tokens=8)
    printed, trace = json.loads(outcome.out), json.loads((tmp_path / "trace.json").read_text())
    assert (printed["token_ids"], printed["forwards"]) == (expected.token_ids, expected.forwards)
    assert len(trace["trace"]) == expected.steps


def test_rows_keep_their_fields_and_order(redraft, tmp_path):
    rows = [
        {"id": 1, "prompt": "a long one " * 5},
        {"steps": "mine", "messages": [{"role": "user", "content": "b"}]},
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    texts = [redraft("generate", prompt, *SMALL).out[:-1] for prompt in (rows[0]["prompt"], "b")]
    expected = [row | {"text": text} for row, text in zip(rows, texts, strict=True)]

    assert redraft("generate", "--input", "in.jsonl", "--output", "out.jsonl", *SMALL).status == 0
    assert read_rows(tmp_path / "out.jsonl") == expected
    detailed = redraft("generate", "--input", "in.jsonl", "--json", *SMALL).out.splitlines()
    assert all(json.loads(line).items() > row.items() for line, row in zip(detailed, expected, strict=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", "\ufeffone\r\n\r\ntwo\r\n"),
        ("in.jsonl", '\ufeff{"Prompt": "one"}\r\n \r\n{"prompt": "two"}'),
    ],
)
def test_files_as_people_save_them(name, content, redraft, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    texts = [
        json.loads(line)["text"] for line in redraft("generate", "--input", name, *SMALL).out.splitlines()
    ]
    assert texts == [redraft("generate", prompt, *SMALL).out[:-1] for prompt in ("one", "two")]


def test_a_full_disk_loses_nothing_and_a_rerun_completes(redraft, tmp_path, monkeypatch):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "x" * length} for length in range(1, 7)])
    command = ["generate", "--input", "in.jsonl", *SMALL, "--output"]
    redraft(*command, "whole.jsonl")
    add, added = Journal.add, []

    def add_until_full(journal, index, row):
        added.append(index)
        if len(added) == 4:
            with journal.path.open("a") as file:
                file.write('[3, {"prom')
            raise OSError(28, "No space left on device")
        add(journal, index, row)

    monkeypatch.setattr(Journal, "add", add_until_full)
    assert "No space left" in redraft(*command, "out.jsonl").err
    assert "another job" in redraft(*command, "out.jsonl", "--top-k", 2).err
    assert redraft(*command, "out.jsonl").status == 0
    assert len(added) == 7
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "whole.jsonl")


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["hi", "--modle", "x"], b"", "--model"),
        (["hi", "--max-tokens", "many"], b"", "--max-tokens"),
        (["hi", "--decoder", "spd:treshold=1"], b"", "did you mean 'threshold'"),
        (["hi", "--model", "no-such-model"], b"", "no model 'no-such-model'"),
        (["hi", "--model", "."], b"", "no config.json"),
        (["hi", "--model", "tiny", "--max-tokens", 5000], b"", "context"),
        ([], b"", "empty"),
        (["--input", "absent.jsonl"], b"", "absent.jsonl: No such file"),
        (["hi", "--input", "in.jsonl"], b"", "not both"),
        (["hi", "--output", "in.jsonl"], b"precious", "--overwrite"),
        (["--input", "in.jsonl"], b"\n", "no rows"),
        (["--input", "in.jsonl"], b"\x81\x8d\xff", "UTF-8"),
        (["--input", "in.jsonl"], b'{"prompt": "a"}\n{oops', "line 2: not JSON"),
        (["--input", "in.jsonl", *SMALL], b'{"prompt": "a"}\n\n{"q": "b"}', 'line 3: a row needs "prompt"'),
        (["--input", "in.jsonl", *SMALL], b'{"prompt": " "}', "line 1: the prompt is empty"),
    ],
)
def test_bad_input_gets_one_line(arguments, content, message, redraft, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(content)
    outcome = redraft("generate", "--model", "tiny", *arguments)
    assert outcome.status and not outcome.out
    assert message in outcome.err and outcome.err.count("\n") == 1
    assert (tmp_path / "in.jsonl").read_bytes() == content


def test_answers_that_were_cut_off_are_counted(redraft, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": QUESTION}] * 2)
    command = ["generate", "--model", "tiny", "--input", "in.jsonl"]
    assert "2 of 2 answers were cut off" in redraft(*command, "--max-tokens", 8).err
    assert redraft(*command).err == ""


def test_generate_reads_columns_as_train_does(redraft, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"system": "s", "text": "a", "note": "b"}])
    llm, command = LLM(GOLDEN / "sdar"), ["generate", "--input", "in.jsonl", *SMALL]
    for flags, prompt in [
        ([], [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]),
        (["--raw", "--prompt-column", "{note}: {text}"], "s\n\nb: a"),
    ]:
        row, [expected] = (
            json.loads(redraft(*command, *flags, "--json").out),
            llm.generate([prompt], max_tokens=8),
        )
        assert (row["text"], row["generated_text"]) == ("a", expected.text)
        assert (row["token_ids"], row["prompt_tokens"]) == (expected.token_ids, expected.prompt_tokens)


def test_a_huge_prompt_is_refused_by_its_line(redraft, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "word " * 10**6}])
    outcome = redraft("generate", "--model", "tiny", "--input", "in.jsonl")
    assert outcome.status == 1 and "line 2: the prompt's 5,000,0" in outcome.err


def test_distilling_nothing_is_an_error(redraft, tmp_path):
    write_rows(tmp_path / "p.jsonl", [{"prompt": QUESTION}])
    outcome = redraft(
        "distill", "--model", "tiny", "--prompts", "p.jsonl", "--output", "d", "--max-tokens", 16
    )
    assert outcome.status == 1 and "raise --max-tokens" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["p.jsonl"]


def test_redirected_progress_is_a_plain_line_now_and_then(capsys):
    bar, now = progress_bar(), 0
    bar.get_time = lambda: now
    with bar:
        task = bar.add_task("", total=10)
        for now in range(5, 55, 5):
            bar.update(task, advance=1, description=f"at {now} s")
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["2 of 10, at 10 s, 0:00:40 left", "8 of 10, at 40 s, 0:00:10 left"]


def test_distill_train_generate(redraft, tmp_path):
    long = "Ben has 9 hats." + " He buys 2 more." * 6 + " How many hats does he have?"
    write_rows(tmp_path / "p.jsonl", [{"prompt": QUESTION}, {"prompt": long}])
    distilled = redraft(
        "distill", "--model", "tiny-base", "--prompts", "p.jsonl", "--output", "d.jsonl", "--max-tokens", 128
    )
    assert "dropped 1 unfinished" in distilled.err
    [row] = read_rows(tmp_path / "d.jsonl")
    assert row["messages"][1]["content"].endswith("The answer is 18.")

    trained = redraft(
        "train", "--model", "tiny-base", "--data", "d.jsonl", "--objective", "oput", "--output", "out"
    )
    assert trained.status == 0 and "spd:threshold=0.5" in trained.err
    assert redraft("generate", "--model", "out", QUESTION, "--max-tokens", 32).status == 0


def test_chat_keeps_the_conversation_and_ctrl_c_stops_only_the_answer(redraft, monkeypatch):
    asked, drafts, step = [], LLM.drafts, Engine.step

    def recording(llm, messages, **options):
        asked.append([message["content"] for message in messages])
        return drafts(llm, messages, **options)

    def interrupted_in_the_second_turn(engine):
        assert len(engine.scheduler.running) + len(engine.scheduler.waiting) == 1
        if len(asked) == 2 and engine.scheduler.running:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(LLM, "drafts", recording)
    monkeypatch.setattr(Engine, "step", interrupted_in_the_second_turn)
    typed = b"one\ntwo\n" + b"x" * 600 + b"\nthree\n/clear\nfour\n"
    outcome = redraft("chat", *SMALL, "--system", "rules", "--decoder", "spd:accept=none", stdin=typed)
    assert outcome.status == 0 and "(stopped)" in outcome.err and "context" in outcome.err
    answer = asked[1][2]
    assert outcome.out.startswith(answer + "\n")
    assert (asked[3], asked[4]) == (["rules", "one", answer, "three"], ["rules", "four"])
