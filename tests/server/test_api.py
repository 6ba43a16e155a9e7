import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from pages import dictate, user
from redraft.engine.options import Options
from redraft.server import protocol
from redraft.server.apis import completions
from support import DECODERS, GOLDEN, golden_llm

QUESTION = "Mia has 14 apples. She buys 9 more. Then she gives 5 to Tom. How many apples does she have now?"
ENDLESS = {"ignore_eos": True}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (openai.types.chat.completion_create_params.CompletionCreateParamsStreaming, completions.ChatBody),
        (openai.types.completion_create_params.CompletionCreateParamsStreaming, completions.CompletionBody),
        (openai.types.chat.ChatCompletionAssistantMessageParam, completions.Message),
        (openai.types.chat.ChatCompletionContentPartTextParam, completions.TextPart),
        (openai.types.chat.ChatCompletionStreamOptionsParam, protocol.StreamOptions),
    ],
)
def test_every_field_of_openais_client_is_honoured_ignored_or_refused_by_name(theirs, ours):
    assert theirs.__annotations__.keys() <= {
        *ours.model_fields,
        *protocol.UNSUPPORTED,
        *protocol.WITHOUT_EFFECT,
    }


def test_every_option_is_a_field():
    fields = {*completions.ChatBody.model_fields, *completions.CompletionBody.model_fields}
    assert Options.__dataclass_fields__.keys() - fields == {"trace"}  # which `diffusing` turns on


def test_sampling_options_give_what_they_give_in_python(serve):
    server = serve()
    options = {
        "temperature": 1, "seed": 3, "n": 2, "max_tokens": 12, "top_k": -1, "min_p": 0.05, "top_logprobs": 3,
        "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"70": 4},
        "stop_token_ids": [71], "continue_final_message": True,
    }  # fmt: skip
    messages = [*user("hi"), {"role": "assistant", "content": "Well"}]
    reply = server.client.chat.completions.create(model="served", messages=messages, extra_body=options)
    for choice, expected in zip(reply.choices, server.llm.chat(messages, **options), strict=True):
        assert choice.message.content == expected.text
        theirs = [each.logprob for token in choice.logprobs.content for each in token.top_logprobs]
        assert theirs == pytest.approx(
            [logprob for top in expected.top_logprobs for _, logprob in top], abs=1e-4
        )
        assert len(theirs) == 3 * len(expected.token_ids) > 0


def test_a_batch_of_twenty_prompts(serve):
    server, prompts = serve(), [f"word {number}" for number in range(20)]
    reply = server.client.completions.create(model="served", prompt=prompts, max_tokens=4, logprobs=2)
    assert [each.text for each in reply.choices] == [
        each.text for each in server.llm.generate(prompts, max_tokens=4)
    ]
    assert all(len(top) >= 2 for each in reply.choices for top in each.logprobs.top_logprobs)


def test_tokenize_counts_what_a_request_counts_and_detokenize_undoes_it(serve):
    server = serve("tiny")
    chat = {"messages": user("hi"), "tools": [{"type": "function", "function": {"name": "now"}}]}
    used = server.http.post("/v1/chat/completions", json=chat | {"max_tokens": 1}).json()["usage"]
    counted = server.http.post("/tokenize", json=chat).json()
    assert (counted["count"], counted["max_model_len"]) == (used["prompt_tokens"], 1024)
    tokens = server.http.post(
        "/tokenize", json={"prompt": "<|user|>é 🍕", "add_special_tokens": False}
    ).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<|user|>é 🍕"}
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert server.http.post("/tokenize", json={}).status_code == 400


def test_chat(serve):
    server = serve("tiny")
    [expected] = server.llm.chat(user(QUESTION))
    reply = server.client.chat.completions.create(model="served", messages=user(QUESTION), logprobs=True)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected.text,
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.token_ids),
    )
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == expected.text
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-3)
    type(reply).model_validate(reply.to_dict())

    # A reply goes back as it came, and what the first turn computed is not computed again.
    turns = [*user(QUESTION), choice.message, *user([{"type": "text", "text": "And then?"}])]
    second = server.client.chat.completions.create(model="served", messages=turns, max_completion_tokens=5)
    assert second.usage.completion_tokens <= 5
    assert second.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens


def test_streamed_chat_with_several_choices(serve):
    create = serve().client.chat.completions
    settings = {"model": "served", "messages": user("hi"), "n": 3, "temperature": 2, "top_p": 0.95, "seed": 5}
    settings |= {"max_tokens": 20, "logprobs": True, "extra_body": ENDLESS}
    whole = create.create(**settings)
    *chunks, last = create.create(**settings, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        mine = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in mine) == choice.message.content
        assert [each.finish_reason for each in mine] == [None] * (len(mine) - 1) + ["length"]
        assert [each.delta.role for each in mine] == ["assistant"] + [None] * (len(mine) - 1)
        assert sum(len(each.logprobs.content) for each in mine) == 20
    assert last.choices == [] and last.usage.total_tokens == whole.usage.prompt_tokens + 60
    type(last).model_validate(chunks[0].to_dict())


@pytest.mark.parametrize("prompt", ["ab", ["ab", "cd"], [64, 65], [[64, 65], [66, 67]]])
def test_completions_take_text_or_ids_and_give_logprobs(prompt, serve):
    server = serve(GOLDEN / "sdar")
    reply = server.client.completions.create(
        model="served", prompt=prompt, max_tokens=1, logprobs=0, extra_body={"block_size": 1}
    )
    for choice, ids in zip(reply.choices, [[64, 65], [66, 67]], strict=False):
        logits = golden_llm("sdar", block_size=1).logits([*ids, 135])[-1]
        logits[135] = -math.inf
        assert (
            choice.text == choice.logprobs.tokens[0] == server.llm.tokenizer.decode([logits.argmax().item()])
        )
        assert choice.logprobs.token_logprobs == pytest.approx([logits.log_softmax(0).max().item()], abs=1e-4)
    assert reply.usage.prompt_tokens == 2 * len(reply.choices)


def test_suffix_is_infilled_on_bidirectional_models_only(serve):
    server, settings = (
        serve(GOLDEN / "llada"),
        {"model": "served", "prompt": "ab", "suffix": "yz", "max_tokens": 3},
    )
    reply = server.client.completions.create(**settings, extra_body={"decoder": "vanilla:steps=1"} | ENDLESS)
    encode = server.llm.tokenizer.encode
    expected = server.llm.logits([*encode("ab"), *[134] * 3, *encode("yz")])[2:5].argmax(dim=-1)
    assert reply.choices[0].text == server.llm.tokenizer.decode(expected.tolist())
    with pytest.raises(openai.BadRequestError, match="bidirectional"):
        serve().client.completions.create(**settings)


def test_diffusing_chunks_carry_the_whole_draft(serve):
    create = serve().client.completions.create
    settings, extra = {"model": "served", "prompt": "hello", "max_tokens": 24}, {"decoder": "spd"} | ENDLESS
    whole = create(**settings, extra_body=extra)
    drafts = [
        chunk.choices[0] for chunk in create(**settings, stream=True, extra_body=extra | {"diffusing": True})
    ]
    assert len(drafts) == whole.usage.forwards
    assert drafts[-1].text == whole.choices[0].text
    assert any("░" in draft.text for draft in drafts) and any(draft.step["revised"] for draft in drafts)


@pytest.mark.parametrize("decoder", ["spd", "rdd:factor=0.05,rollbacks=2"])
def test_a_plain_stream_is_final_text_and_never_shows_the_stop_string(decoder, serve):
    create = serve().client.completions.create
    settings = {
        "model": "served",
        "prompt": "hello",
        "max_tokens": 48,
        "extra_body": {"decoder": decoder} | ENDLESS,
    }
    text = create(**settings).choices[0].text
    chunks = [chunk.choices[0].text for chunk in create(**settings, stream=True)]
    assert "".join(chunks) == text and len(chunks) > 1
    stop = text[15:35]
    *_, last = cut = [chunk.choices[0] for chunk in create(**settings, stop=stop, stream=True)]
    assert ("".join(each.text for each in cut), last.finish_reason) == (text.partition(stop)[0], "stop")


def test_an_emoji_split_across_blocks_is_streamed_whole(serve):
    server, text = serve("tiny"), "a" + "😀" * 20
    dictate(server.llm, text)
    chunks = [
        chunk.choices[0].text
        for chunk in server.client.completions.create(
            model="served", prompt=[9], stream=True, extra_body={"decoder": "spd"}
        )
    ]
    assert "".join(chunks) == text and len(chunks) == 3


def test_logprobs_give_the_bytes_of_each_part_of_a_character(serve):
    server, text = serve("tiny"), "I love 🍕"
    dictate(server.llm, text)
    reply = server.client.chat.completions.create(model="served", messages=user("hi"), logprobs=True)
    parts = reply.choices[0].logprobs.content
    assert b"".join(bytes(part.bytes) for part in parts) == text.encode()
    assert (parts[-1].token, parts[-1].bytes) == ("\ufffd", [0x95])


def test_eight_clients_get_what_they_would_one_at_a_time_warm_or_cold(serve):
    server = serve()

    def ask(index):
        extra = {"decoder": DECODERS[index % len(DECODERS)]} | ENDLESS
        reply = server.client.chat.completions.create(
            model="served", messages=user("word " * index), max_tokens=24, temperature=index % 2, seed=index,
            extra_body=extra,
        )  # fmt: skip
        return reply.choices[0].message.content

    alone = list(map(ask, range(8)))
    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            assert list(pool.map(ask, range(8))) == alone


def test_models_health_and_metrics(serve):
    server = serve()
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("served").id]
    server.client.completions.create(model="served", prompt="hi", max_tokens=7, extra_body=ENDLESS)
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.completions.create(model="gpt-4", prompt="hi")
    assert refusal.value.code == "model_not_found"
    assert server.client.get(f"{server.url}/health", cast_to=object) == {"status": "ok"}
    metrics = server.client.get(f"{server.url}/metrics", cast_to=str)
    assert server.client.models.retrieve("served").max_model_len == server.llm.config.context
    later_tokens = float(metrics.partition("redraft_inter_token_seconds_count ")[2].split()[0])
    assert "redraft_time_to_first_token_seconds_count 1.0" in metrics and 0 < later_tokens < 7
    for line in ("completion_tokens_total 7.0", 'errors_total{status="404"} 1.0', "kv_tokens_used 0.0"):
        assert f"redraft_{line}" in metrics


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "s"}}}, "response_format"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"chat_template_kwargs": {"tools": 5}}, "tools must be a list"),
        ({"echo": True}, "echo"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"n": 129}, "n:"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"stop": ["x"] * 17}, "stop must be a string or a list of at most 16"),
        ({"stop": "x" * 257}, "at most 256 characters"),
        ({"stop": ["x" * 257]}, "at most 256 characters"),
        ({"decoder": "spd:treshold=1"}, "treshold"),
        ({"diffusing": True}, "diffusing"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages.0.content.0.type"),
    ],
)
def test_a_bad_field_fails_by_name_before_decoding(fields, named, serve, fed_spans):
    with pytest.raises(openai.BadRequestError) as refusal:
        serve().client.chat.completions.create(model="served", messages=user("hi"), extra_body=fields)
    assert named in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"
    assert not fed_spans


def test_fields_that_ask_for_nothing_are_accepted(serve):
    idle = {
        "tools": [],
        "presence_penalty": 0,
        "response_format": {"type": "text"},
        "user": "me",
        "stop": None,
    }
    messages = [
        {"role": "developer", "content": "Be short."},
        {"role": "user", "content": "hi", "name": "me"},
    ]
    assert (
        serve()
        .client.chat.completions.create(model="served", messages=messages, max_tokens=1, **idle)
        .choices
    )
