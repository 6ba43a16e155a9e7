"""Whatever the decoder and the model, only valid text becomes final."""

import json
import re
import subprocess
import sys
from itertools import cycle

import jsonschema
import numpy as np
import pydantic
import pytest

from redraft import LLM, Options, RedraftError
from redraft.decoding.json_schema import prepared
from support import BENCHMARKS, DECODERS, FAMILIES, golden_llm, mixed_jobs, random_prompts, run

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
}
PATTERN = r"[a-f]{3,12}-\d\d(,[xyz]{1,9}){1,2}\."
CONSTRAINTS = [
    ({"json_schema": PERSON}, lambda text: jsonschema.validate(json.loads(text), PERSON) is None),
    ({"regex": PATTERN}, re.compile(PATTERN).fullmatch),
    ({"choices": ("yes", "yes, twice", 'a "no"')}, ("yes", "yes, twice", 'a "no"').__contains__),
    ({"grammar": 'start: "(" /[ab]{1,20}/ ")"'}, re.compile(r"\([ab]{1,20}\)").fullmatch),
    ({"grammar": 'root ::= "<" [0-9] [0-9]? ">"'}, re.compile(r"<\d\d?>").fullmatch),
]


def real_schemas():
    if not (path := BENCHMARKS / "json_schemas/schemas.jsonl").exists():
        pytest.skip("the schemas are not here")
    return [json.loads(line)["schema"] for line in path.read_text().splitlines()]


def accepts(llm, schema):
    try:
        llm.encode([1], Options(json_schema=schema))
    except RedraftError as error:
        assert re.search(r'"(not|oneOf|\$ref)"|maxProperties', str(error)) and "\n" not in str(error)
        return False
    return True


@pytest.mark.parametrize("family", FAMILIES)
def test_every_decoder_keeps_to_every_kind_of_constraint_beside_free_requests(family):
    llm, free = golden_llm(family), mixed_jobs(2)
    turn = FAMILIES.index(family)
    cases = list(zip(DECODERS, cycle(CONSTRAINTS[turn % 5 :] + CONSTRAINTS[: turn % 5]), strict=False))
    jobs = [
        ([1, 2, 3 + index], Options(96, decoder, temperature=index % 2, seed=index, **given))
        for index, (decoder, (given, _)) in enumerate(cases)
    ]
    results = run(llm, jobs + free)
    for result, (decoder, (_, is_valid)) in zip(results, cases, strict=False):
        assert result.finish_reason == "stop" and is_valid(result.text), (decoder, result.text)
    assert results[len(jobs) :] == run(llm, free)
    assert results[0] == run(llm, jobs[:1])[0]


@pytest.mark.parametrize("decoder", ["threshold", "rdd", "spd", "redraft"])
def test_what_is_streamed_is_never_taken_back_and_traces_hold_every_token(decoder):
    llm, options = golden_llm("sdar"), {"decoder": decoder, "json_schema": PERSON, "max_tokens": 96}
    [whole] = llm.generate([[5, 6]], trace=True, **options)
    assert "".join(llm.stream([5, 6], **options)) == whole.text
    assert all(whole.text.startswith(draft.text) for draft in llm.drafts([5, 6], **options))
    assert {at for step in whole.trace for at in step.committed} >= set(range(2, 2 + len(whole.token_ids)))


@pytest.mark.parametrize("decoder", ["autoregressive", "speculative", "vanilla", "spd"])
def test_forced_tokens_take_no_forward(llama, decoder):
    llm = golden_llm("sdar") if decoder in ("vanilla", "spd") else LLM(llama)
    text = "the same long words, "
    [chosen], [fixed], [cut] = (
        llm.generate([[1]], decoder=decoder, regex=regex, max_tokens=limit)
        for regex, limit in [(f"{text}[ab]{text}", 99), (text, 99), (text, 3)]
    )
    assert len(chosen.token_ids) > 20 and chosen.forwards <= 2
    assert (fixed.text, fixed.finish_reason, fixed.forwards) == (text, "stop", 1)
    assert text.startswith(cut.text) and (len(cut.token_ids), cut.finish_reason) == (3, "length")


@pytest.mark.parametrize("settings", [{}, {"fused": False}], ids=str)
def test_drafting_gives_the_same_constrained_tokens(llama, drafter, settings):
    llm = LLM(llama, device="cpu", drafter=drafter, **settings)
    constraints = [given for given, _ in CONSTRAINTS] + [{"regex": "([a-m ]{4}; )+"}, {"regex": "[^a-f]*"}]
    samplings = [{}, {"temperature": 0.8}, {"temperature": 1, "top_p": 0.7, "min_p": 0.1}]
    cases = list(zip(random_prompts(21), cycle(constraints), cycle(samplings), strict=False))
    plain, *drafted = (
        run(
            llm,
            [(ids, Options(60, decoder, seed=1, top_logprobs=2, **rule, **how)) for ids, rule, how in cases],
        )
        for decoder in ("autoregressive", "speculative:adaptive=false", "speculative:adaptive=false,passes=2")
    )
    for results in drafted:
        assert sum(each.forwards for each in results) < sum(each.forwards for each in plain)
        for ours, theirs in zip(results, plain, strict=True):
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
            assert [each[0][0] for each in ours.top_logprobs] == [each[0][0] for each in theirs.top_logprobs]


def test_real_schemas_are_accepted_and_their_answers_validate():
    schemas = [schema for schema in real_schemas() if accepts(golden_llm("sdar"), schema)]
    assert len(schemas) >= 114
    rng, finished = np.random.default_rng(0), 0
    for family, decoder in zip(FAMILIES, cycle(["threshold", "rdd", "spd", "redraft"]), strict=False):
        llm, sample = golden_llm(family), [schemas[at] for at in rng.choice(len(schemas), 4)]
        closing = dict.fromkeys(llm.tokenizer.encode_rendered('"') + llm.tokenizer.encode_rendered("}"), 10)
        jobs = [([1], Options(96, decoder, json_schema=schema, logit_bias=closing)) for schema in sample]
        for schema, result in zip(sample, run(llm, jobs), strict=True):
            if result.finish_reason == "stop":
                jsonschema.validate(json.loads(result.text), schema)
                finished += 1
    assert finished >= 8


def test_an_object_is_closed_only_where_its_keys_are_all_listed():
    listed = {"properties": {"format": {"type": "string", "format": "path"}, "b": {"const": {"format": "x"}}}}
    assert prepared(listed)["additionalProperties"] is False
    assert prepared(listed)["properties"] == {"format": {"type": "string"}, "b": {"const": {"format": "x"}}}
    for more in ({"required": ["c"]}, {"allOf": [{"required": ["c"]}]}, {"anyOf": [{"required": ["c"]}]}):
        assert "additionalProperties" not in prepared(listed | more)


@pytest.mark.parametrize("bounds", [{}, {"minimum": 1}, {"exclusiveMinimum": 5}])
def test_an_integers_digits_cannot_run_on(bounds):
    llm = golden_llm("sdar")
    [one] = llm.tokenizer.encode_rendered("1")
    [result] = llm.generate(
        [[1]], json_schema={"type": "integer"} | bounds, logit_bias={one: 100}, max_tokens=40
    )
    assert (result.text, result.finish_reason) == ("1" * 19, "stop")


def test_a_pydantic_model_is_a_schema():
    class Answer(pydantic.BaseModel):
        sure: bool

    [result] = golden_llm("sdar").generate([[1]], json_schema=Answer, max_tokens=40)
    assert isinstance(Answer.model_validate_json(result.text).sure, bool)


def test_a_chat_can_be_made_to_call_a_tool():
    llm, asked = LLM("tiny"), [{"role": "user", "content": "Who?"}]
    tools = [{"type": "function", "function": {"name": "add", "parameters": PERSON}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    [result] = llm.chat(asked, **options)
    [call] = result.tool_calls
    assert call["function"]["name"] == "add" and not result.text and not list(llm.stream(asked, **options))
    jsonschema.validate(json.loads(call["function"]["arguments"]), PERSON)
    [either] = llm.chat(asked, tools=tools, choices=["a", "b"], parallel_tool_calls=False, max_tokens=200)
    assert either.tool_calls or either.text in ("a", "b")
    begun = [*asked, {"role": "assistant", "content": "Sam has"}]
    assert llm.tokenizer.decode(llm.encode(begun, Options(continue_final_message=True))).endswith("Sam has")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, 'keyword "uniqueItems" is not supported'),
        ({"json_schema": {"oneOf": [{"minimum": 1}, {"maximum": 3}]}}, '"oneOf"'),
        ({"json_schema": {"$ref": "other.json"}}, "must point into the schema"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
        ({"json_schema": {"enum": ["x" * 2**18]}}, "at most 262,144"),
        ({"json_schema": '{"items": ' * 200 + "{}" + "}" * 200}, "nested"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"regex": "a("}, "unclosed group"),
        ({"grammar": "start: start"}, "no text"),
        ({"grammar": 'start: x\nx[stop="b"]: /.*/'}, "stop="),
        ({"choices": []}, "cannot be empty"),
        ({"choices": "yes"}, "must be a list"),
        ({"regex": "a", "choices": ["a"]}, "only one of regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "contradict"),
        ({"chat_template_kwargs": {"a": 1}}, "is for conversations"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(RedraftError, match=message) as refusal:
        golden_llm("sdar").generate([[1]], **options)
    assert "\n" not in str(refusal.value)


def test_llguidance_is_imported_only_for_a_constraint():
    program = "import sys, redraft.engine.request; assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
