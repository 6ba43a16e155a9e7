"""Each layout of a row, from the file to the tokens that training supervises."""

import json
from dataclasses import replace

import datasets
import pytest
import tokenizers

from redraft import RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.data.rows import Columns, Row, read_conversations
from redraft.training.data import read_examples, read_version_1_examples
from redraft.training.recipe import load_recipe
from support import FAMILIES, GOLDEN, write_rows

TINY = open_checkpoint("tiny")
# Like Qwen3's: only the last reply keeps its reasoning, and a prompt may open with an empty block of it.
THINKING = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}
{% if m.role == 'assistant' %}<|assistant|>{% set parts = m.content.split('</think>') %}
{% set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}
{% if loop.last %}<think>[{{ thought }}]</think>{% endif %}{{ parts[-1] }}
{%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|endoftext|>
{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}
{% if add_generation_prompt %}<|assistant|><think>[]</think>{% endif %}"""
ADD = {"name": "add", "parameters": {"a": "int"}}
CALL = {"name": "add", "arguments": {"a": 1}}


def turns(*texts, system=None):
    said = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + said


def shared(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def recipe_with(**settings):
    return load_recipe(None, model="tiny", data="d", output="o", objective="masked", **settings)


def with_template(template):
    backend = tokenizers.Tokenizer.from_str(TINY.tokenizer.backend.to_str())
    backend.add_tokens(["<think>", "</think>"])
    return replace(TINY, tokenizer=Tokenizer(backend, {}, template))


@pytest.fixture
def taught(tmp_path):
    """Each example of the rows, as the text of its prompt and of what is supervised."""

    def read(*rows, source=TINY, **settings):
        write_rows(path := tmp_path / "rows.jsonl", rows)
        examples = read_examples(str(path), recipe_with(**settings), source)
        spelled = lambda ids: source.tokenizer.backend.decode(ids.tolist(), skip_special_tokens=False)  # noqa: E731
        return [
            (spelled(e.tokens[: e.prompt_length]), spelled(e.tokens[e.prompt_length :])) for e in examples
        ]

    return read


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"system": "French.", "prompt": "Hi", "response": "Salut"}, turns("Hi", "Salut", system="French.")),
        ({"context": "Ann is 9.", "question": "Age?", "answer": 9}, turns("Ann is 9.\n\nAge?", "9")),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, turns("Add\n\n1 2", "3")),
        (
            {"instruction": "Add", "input": "", "output": "3", "history": [["a", "b"]]},
            turns(*"ab", "Add", "3"),
        ),
        ({"input": "a", "output": True}, turns("a", "true")),
        ({"question": "a", "choices": ["x", "y"], "answer": 0}, turns("a\nA. x\nB. y", "0")),
        ({"prompt": "a", "completion": "b"}, turns(*"ab")),
        ({"prompt": turns("a"), "completion": turns(*"ab")[1:]}, turns(*"ab")),
        ({"prompt": "a", "chosen": turns(*"ab")}, turns(*"ab")),
        ({"chosen": turns(*"ab")}, turns(*"ab")),
        ({"prompt": "a", "completions": ["b", "c"], "labels": [True, True]}, turns("a", "b\nc")),
        ({"prompt": "a", "messages": turns(*"abcd"), "system": "s"}, turns(*"abcd", system="s")),
        ({"conversations": shared(("system", "s"), ("human", "a"), ("gpt", "b"))}, turns(*"ab", system="s")),
        ({"conversations": shared(("human", "a")), "chosen": shared(("gpt", "b"))[0]}, turns(*"ab")),
        ({"conversations": {"from": ["human", "gpt"], "value": ["a", "b"]}}, turns(*"ab")),
        ({"messages": json.dumps(turns(*"ab"))}, turns(*"ab")),
        ({"messages": repr(turns(*"ab"))}, turns(*"ab")),
        ({"messages": turns([{"type": "text", "text": "a"}], "b")}, turns(*"ab")),
        ({"id": 7, "text": "a", "answer": "b"}, turns(*"ab")),
    ],
)
def test_each_layout_is_read_whole(fields, expected, tmp_path, caplog):
    write_rows(tmp_path / "a.jsonl", [fields])
    [row] = read_conversations(tmp_path / "a.jsonl")
    assert (row.question(), row.response()) == (expected[:-1], expected[-1]["content"])
    assert not caplog.text


def test_a_column_that_only_shares_a_parts_name_is_reported(tmp_path, caplog):
    others = {"history": "long", "tools": ["saw"], "context": {"a": 1}, "conversation": "A: hi", "options": 3}
    write_rows(tmp_path / "a.jsonl", [{"prompt": "a"} | others])
    [row] = read_conversations(tmp_path / "a.jsonl")
    assert row.prompt() == "a" and all(f'"{name}"' in caplog.text for name in others)


def test_named_columns_keep_their_companions_and_a_template_takes_any(tmp_path, caplog):
    fields = {"Task": "Add {note}", "input": "1 2", "sum": "3", "note": "n", "id": 1}
    write_rows(tmp_path / "a.jsonl", [fields])
    [row] = read_conversations(tmp_path / "a.jsonl", Columns("task", "sum"))
    assert row.conversation.messages == turns("Add {note}\n\n1 2", "3")
    assert """will not see "note"; """ in caplog.text and "'{note} {task}'" in caplog.text
    assert Row(fields, "", Columns("{note}\\n{task} {}")).prompt() == "n\nAdd {note} {}"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": "a"}, "has only q; name its column with --prompt-column"),
        ({"prompt": "a", "a": "b"}, "name its column with --response-column"),
        ({"prompt": "a", "response": " "}, "the response is empty"),
        ({"messages": "hi"}, "must be a list of messages"),
        ({"messages": turns("a")}, "no reply"),
        ({"messages": turns([{"type": "image"}], "b")}, "not text"),
        ({"input_ids": [1, 10**6]}, "token ids"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(fields, message, taught):
    with pytest.raises(RedraftError, match=f"line 2: .*{message}"):
        taught({"prompt": "a", "response": "b"}, fields)


def test_every_reply_is_supervised_unless_it_is_marked(taught, caplog):
    first = ("<|user|> a<|assistant|>", "b<|endoftext|>")
    second = ("".join(first) + "<|user|> c<|assistant|>", "d<|endoftext|>")
    assert taught({"messages": turns(*"abcd")}) == [first, second]
    marked = turns(*"abcd")
    marked[1]["weight"] = 0
    assert taught({"messages": marked}, {"prompt": "a", "completion": "b", "label": False}) == [second]
    assert "left out 2 replies" in caplog.text


def test_a_reply_gets_the_templates_own_reasoning_block(taught):
    source, expected = with_template(THINKING), "<|user|>q<|assistant|><think>[add]</think>4<|endoftext|>"
    apart = [*turns("q"), {"role": "assistant", "content": "4", "reasoning_content": "add"}]
    for messages in (turns("q", "<think>add</think>4"), apart):
        [(prompt, reply)] = taught({"messages": messages}, source=source)
        assert prompt + reply == expected and "add" in reply
    assert taught({"messages": turns("q", "4")}, source=source)[0][1] == "4<|endoftext|>"


def test_a_reply_follows_an_empty_reasoning_block_that_only_the_prompt_has(taught):
    source = with_template(THINKING.replace("{% if loop.last %}", "{% if loop.last and thought %}"))
    opening = "<|user|>q<|assistant|><think>["
    assert taught({"messages": turns("q", "<b>")}, source=source) == [
        (f"{opening}]</think>", "<b><|endoftext|>")
    ]
    assert taught({"messages": turns("q", "<think>a</think>4")}, source=source) == [
        (opening, "a]</think>4<|endoftext|>")
    ]


def test_reasoning_that_the_template_leaves_out_is_reported(taught, caplog):
    taught({"messages": [*turns("q"), {"role": "assistant", "content": "4", "reasoning_content": "add"}]})
    assert "leaves out reasoning_content" in caplog.text


def test_a_role_that_the_template_leaves_out_is_reported(taught, caplog):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    taught(
        {"system": "Answer in French.", "prompt": "Hi", "response": "Salut"}, source=with_template(template)
    )
    assert "leaves out system messages" in caplog.text and "user messages" not in caplog.text


def test_a_template_that_rewrites_earlier_turns_still_supervises_only_the_reply(taught):
    template = "{% for m in messages %}{{ '!' * (loop.last and m.role == 'user') + m.content }}{% endfor %}"
    assert taught({"messages": turns(*"ab")}, source=with_template(template)) == [("!a", "b<|endoftext|>")]


def test_tools_and_calls_reach_the_template_from_each_layout(taught, tmp_path):
    tools = [{"type": "function", "function": ADD}]
    call = {"type": "function", "function": CALL | {"arguments": '{"a": 1}'}}
    after = [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "two"}]
    openai = {"messages": [*turns("q"), {"role": "assistant", "content": None, "tool_calls": [call]}, *after]}
    said = shared(("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "two"))
    source = with_template(THINKING)
    calling, answering = examples = taught(openai | {"tools": tools}, source=source)
    assert calling[0].startswith(json.dumps(tools)) and calling[1] == json.dumps(CALL) + "<|endoftext|>"
    assert json.dumps(CALL) in answering[0] and answering[1] == "two<|endoftext|>"
    assert taught({"conversations": said, "tools": json.dumps([ADD])}, source=source) == examples

    # Arrow pads each tool with the other's keys.
    other = [{"type": "function", "function": {"name": "neg", "parameters": {"b": "int"}}}]
    rows = [{"prompt": "q", "tools": each} for each in (tools, other)]
    datasets.Dataset.from_list(rows).to_parquet(str(tmp_path / "a.parquet"))
    assert [row.template_columns()["tools"] for row in read_conversations(tmp_path / "a.parquet")] == [
        tools,
        other,
    ]


def test_a_template_that_knows_no_tools_learns_calls_as_they_are_served(taught):
    messages = [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]
    [(prompt, reply)] = taught({"messages": messages, "tools": [ADD]})
    assert "parameters" in prompt and reply.startswith("<tool_call>") and json.dumps(CALL) in reply


def test_a_model_with_no_template_trains_on_plain_text(taught):
    rows = [{"prompt": "Mia has", "completion": " 4 pens"}, {"system": "s", "prompt": "Mi", "response": "a"}]
    expected = [("Mia has", " 4 pens<|endoftext|>"), ("s\n\nMi", "a<|endoftext|>")]
    assert taught(*rows, source=with_template(None)) == expected


def test_long_text_is_cut_into_pieces_and_a_long_reply_is_counted(taught, tmp_path, caplog):
    text = "Mia has 14 apples. " * 2000
    pieces = taught({"text": text}, {"prompt": text * 50, "response": "a"}, max_length=100)
    assert "".join(map("".join, pieces)) == text + "<|endoftext|>"
    assert "left out 1 examples longer than 100 tokens, the first from line 2" in caplog.text

    (tmp_path / "a.txt").write_text(text[:500])
    examples = read_examples(str(tmp_path / "a.txt"), recipe_with(max_length=100), TINY)
    assert [example.finished for example in examples] == [False] * (len(examples) - 1) + [True] and examples[
        1:
    ]


def test_rows_that_mark_their_own_tokens(taught):
    segments = [{"label": False, "text": "<|user|>a"}, {"label": True, "text": "b<|endoftext|>"}]
    ids = TINY.tokenizer.encode("<|user|>a") + TINY.tokenizer.encode("b<|endoftext|>")
    rows = [
        {"segments": segments},
        {"input_ids": ids, "labels": [-100, -100, *ids[2:]]},
        {"input_ids": ids, "completion_mask": [0, 0, 1, 1]},
    ]
    assert taught(*rows) == [("<|user|>a", "b<|endoftext|>")] * 3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_pair_gives_the_tokens_that_it_always_has(family, tmp_path):
    source, recipe = (
        open_checkpoint(GOLDEN / family, attention="full", block_size=4),
        recipe_with(),
    )
    write_rows(path := tmp_path / "a.jsonl", [{"prompt": "Hi", "response": "Yes <|endoftext|>"}])
    prompt = source.tokenizer.encode_chat(turns("Hi"))
    expected = [*prompt, *source.tokenizer.encode_reply("Yes <|endoftext|>"), source.stop_ids[0]]
    for read in (read_examples, read_version_1_examples):
        [example] = read(str(path), recipe, source)
        assert (example.tokens.tolist(), example.prompt_length) == (expected, len(prompt))
