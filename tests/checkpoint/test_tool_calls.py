"""Each format's calls and reasoning: what is rendered, what the grammar allows, and what is parsed."""

import json
import random

import jsonschema
import llguidance
import pytest
import tokenizers

from redraft.checkpoint.checkpoint import ASSETS
from redraft.checkpoint.reply_grammar import reply_grammar
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import parse_tools
from redraft.engine.grammar import _vocabulary
from redraft.engine.output import Output
from redraft.engine.reply import ReplyReader, read_reply
from redraft.errors import RedraftError

TINY = Tokenizer.load(ASSETS / "tiny")
END = TINY.id_of("<|endoftext|>")
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "role": {"enum": ["guest", "host"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "$defs": {"stop": {"type": "object", "properties": {"by": {"type": "boolean"}}, "required": ["by"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CITY = 'a "b", c: {😀}'
CALLS = [("weather", {"city": CITY, "days": 2, "stops": [{"by": True}]}), ("now", {})]
WEATHER = json.dumps({"name": "weather", "arguments": CALLS[0][1]}, ensure_ascii=False)
NOW = '{"name": "now", "arguments": {}}'
TAGGED = f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"
QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
# A sign of the format in the template, its tokens, whether they are control tokens, and CALLS as written.
FORMATS = {
    "untaught": ("", [], False, TAGGED),
    "qwen": ("<tool_call>", QWEN_TOKENS, False, TAGGED),
    "control": ("<tool_call>", QWEN_TOKENS, True, TAGGED),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], True, f"[TOOL_CALLS] [{WEATHER}, {NOW}]"),
    "llama": ('"parameters": dictionary', [], False, WEATHER.replace("arguments", "parameters")),
    "gemma": (
        "<|tool_call>", GEMMA_TOKENS, True,
        f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2,stops:[{{by:true}}]}}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "xml": (
        "<parameter=", QWEN_TOKENS, False,
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n2\n"
        '</parameter>\n<parameter=stops>\n[{"by": true}]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
}  # fmt: skip


def tokenizer_for(name):
    sign, tokens, control, _ = FORMATS[name]
    backend = tokenizers.Tokenizer.from_str(TINY.backend.to_str())
    (backend.add_special_tokens if control else backend.add_tokens)(tokens)
    return Tokenizer(backend, {}, (f"{{# tools: {sign} #}}" if sign else "") + TINY.template)


def read(tokenizer, written, tools=TOOLS, prompt="hi", stops=()):
    """(reasoning, text, calls), which must be the same whole and token by token."""
    ids = tokenizer.encode_rendered(written) if isinstance(written, str) else written
    output = Output(tokenizer, {END}, stops, 10_000, tokenizer.encode_rendered(prompt))
    reader, pieces = ReplyReader(output, parse_tools(tools)), []
    for token in [*ids, END]:
        if not output.finish_reason:
            output.extend([token])
            pieces.append(reader.read())
    streamed, whole = (
        (
            "".join(each.reasoning or "" for each in parts),
            "".join(each.text for each in parts),
            [
                (call["function"]["name"], json.loads(call["function"]["arguments"]))
                for each in parts
                for call in each.tool_calls
            ],
        )
        for parts in (pieces, [read_reply(output, parse_tools(tools))])
    )
    assert streamed == whole
    return whole


def matcher_for(tokenizer, *choice, prompt="hi", answer=None):
    grammar = reply_grammar(tokenizer, tokenizer.encode_rendered(prompt), parse_tools(TOOLS, *choice), answer)
    vocabulary = _vocabulary(tokenizer, tokenizer.backend.get_vocab_size(), frozenset({END}), None)
    matcher = llguidance.LLMatcher(vocabulary, grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(tokenizer, text, *choice, **others):
    ids, matcher = tokenizer.encode_rendered(text), matcher_for(tokenizer, *choice, **others)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_a_formats_own_calls_are_parsed_and_allowed(name):
    tokenizer, written = tokenizer_for(name), FORMATS[name][-1]
    assert read(tokenizer, written) == ("", "", CALLS[:1] if name == "llama" else CALLS)
    if name == "untaught":
        assert not allows(tokenizer, written, "required")
        written = written[: written.rindex("\n<tool_call>")]
    assert allows(tokenizer, written, "required")
    assert not allows(tokenizer, "Hello", "required")
    assert not allows(tokenizer, written.replace("2", "0"), "required")
    assert not allows(tokenizer, written, {"type": "function", "function": {"name": "now"}})
    assert allows(tokenizer, "Hello", "auto", False)
    assert allows(tokenizer, written, "auto", False) == (name in ("llama", "untaught"))


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    tokenizer, draw = tokenizer_for(name), random.Random(0)
    start = matcher_for(tokenizer, {"type": "function", "function": {"name": "weather"}})
    closers = [*tokenizer.markers.values(), *map(tokenizer.id_of, '"]}')]
    ending = tokenizer.encode_rendered("\n</parameter>\n")
    for _ in range(12):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_stopped():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            step = [
                draw.choice(
                    [token for token in closers if token in allowed and draw.random() < 0.4] or allowed
                )
            ]
            if name == "xml" and draw.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
                step = ending
            assert matcher.consume_tokens(step)
            ids += step
        _, text, calls = read(tokenizer, ids)
        assert not text and [called for called, _ in calls] == ["weather"]
        jsonschema.validate(calls[0][1], PARAMETERS)


@pytest.mark.parametrize("name", ["untaught", "qwen", "control"])
def test_reasoning_text_and_calls_come_apart(name):
    tokenizer = tokenizer_for(name)
    assert read(tokenizer, f"<think>\nHm. {TAGGED}\n</think>\n\nLet me look.\n{TAGGED}\n")[1:] == (
        "Let me look.",
        CALLS,
    )
    assert read(tokenizer, "a\nb\n</think>\n\n4 ", None, prompt="q<think>\n") == ("a\nb", "4 ", [])
    assert read(tokenizer, "<think>cut off", None) == ("cut off", "", [])
    assert read(tokenizer, "<think>\n\n</think>\n\nyes. no", None, stops=["."]) == ("", "yes", [])
    assert read(tokenizer, " 1 <2 <th\n") == ("", " 1 <2 <th\n", [])


def test_gemmas_thought_channel():
    tokenizer = tokenizer_for("gemma")
    assert read(tokenizer, "<|channel>thought\nHm.\n<channel|>Yes", None) == ("Hm.", "Yes", [])
    assert read(tokenizer, "<|channel>thought\n<channel|>" + FORMATS["gemma"][-1]) == ("", "", CALLS)
    assert read(tokenizer, "Hm.<channel|>Yes", prompt="<|channel>thought\n") == ("Hm.", "Yes", [])
    assert allows(tokenizer, "<|channel>thought\nHm.<channel|>Yes", "auto", False)


@pytest.mark.parametrize("name", ["untaught", "qwen"])
def test_reasoning_that_the_prompt_opens_ends_before_a_constraint_begins(name):
    tokenizer, settings = tokenizer_for(name), {"prompt": "<think>\n", "answer": '"yes"'}
    assert allows(tokenizer, "Hm.</think>\n\nyes", "none", **settings)
    assert allows(tokenizer, f"Hm.</think>\n\n<tool_call>\n{NOW}\n</tool_call>", "auto", **settings)
    assert not allows(tokenizer, "Hm.</think>\n\nno", "auto", **settings)


@pytest.mark.parametrize(
    "written",
    [
        TAGGED[:40],
        'See: <tool_call>{"name": "other", "arguments": {}}</tool_call> there',
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>',
        '{"name": "Ann", "age": 9}',
    ],
)
def test_what_is_not_a_whole_call_of_a_given_tool_stays_text(written):
    assert read(TINY, written) == ("", written, [])


def test_calls_are_text_without_tools_and_are_found_with_markers_missing_or_in_arguments():
    assert read(TINY, TAGGED, None) == ("", TAGGED, [])
    for written in (NOW, f"```json\n{NOW}\n```", f"<tool_call>[{NOW}]"):
        assert read(TINY, written) == ("", "", CALLS[1:])
    assert read(TINY, TAGGED.replace("😀", "</tool_call>"))[2][0][1]["city"].endswith("{</tool_call>}")


@pytest.mark.parametrize("refusal", ["", "{{ raise_exception('no') if messages[0].role == 'system' }}"])
def test_a_template_that_knows_no_tools_is_given_them_as_messages(refusal):
    tokenizer = Tokenizer(TINY.backend, {}, refusal + TINY.template)
    calls = [
        {"id": "1", "function": {"name": "now", "arguments": r'{"a": "\u003c|user|>"}'}},
        {"id": "2", "function": {"name": "weather", "arguments": {"role": "x", "content": [1]}}},
    ]
    asking = [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": calls}]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in ("2b", "1a")]
    ids = tokenizer.encode_chat([*asking, *results], {"tools": TOOLS})
    text = tokenizer.decode(ids)
    assert json.dumps(TOOLS[0]["function"]) in text
    assert text.endswith(
        'When?\n\nweather({"role": "x", "content": [1]}) returned: b\n\n'
        'now({"a": "<|user|>"}) returned: a\n\nUse this to answer.'
    )
    assert ids.count(tokenizer.id_of("<|user|>")) == (1 if refusal else 2)
    assert '<tool_call>\n{"name": "now", "arguments": {"a": "<|user|>"}}\n' in tokenizer.render_chat(asking)


def test_a_final_message_is_continued_where_it_ends():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    expected = TINY.encode_rendered("<|user|> Hi<|assistant|>Well, ")
    assert TINY.encode_chat(messages, continue_final_message=True) == expected
    with pytest.raises(RedraftError, match="assistant's message last"):
        TINY.encode_chat(messages[:1], continue_final_message=True)


@pytest.mark.parametrize(
    ("tools", "choice", "named"),
    [
        (TOOLS * 2, None, "two tools"),
        ([{"type": "web_search"}], None, "tools.0"),
        ([{"function": {"name": 'a"b'}}], None, "needs a name"),
        ([{"function": {"name": "a", "parameters": {"type": "string"}}}], None, "parameters of a"),
        (TOOLS, {"type": "function", "function": {"name": "other"}}, "not in tools"),
        (TOOLS, "always", "tool_choice must be"),
        (None, "required", "give tools"),
    ],
)
def test_bad_tools_are_refused(tools, choice, named):
    with pytest.raises(RedraftError, match=named):
        parse_tools(tools, choice)
