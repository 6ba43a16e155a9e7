"""The clients that people use, each against a real server.

In each conversation the model itself makes a forced call, and its answer to the result is dictated.
"""

import json
import re
import socket
from typing import Literal

import openai
import pydantic
import pytest

from pages import dictate, user
from redraft.server.access import is_loopback

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
NAMED = {"type": "function", "function": {"name": "weather"}}
ARGUMENTS = [{"city": "Oslo"}, {"city": "Lima"}]
TWO_CALLS = "<think>\nBoth.\n</think>\n\nLooking." + "".join(
    f"\n<tool_call>\n{json.dumps({'name': 'weather', 'arguments': each})}\n</tool_call>" for each in ARGUMENTS
)
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false",
}  # fmt: skip


class Verdict(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    sunny: bool


@pytest.fixture
def server(serve, monkeypatch):
    """Clients are told to contact nothing else, and cannot look up another host."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    look_up, others = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **keywords):
        if not is_loopback(host.decode() if isinstance(host, bytes) else host):
            others.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield serve("tiny", api_key="key")
    assert not others


def answer_the_result(server):
    """From now on the model says "Sunny.", but only to a prompt that holds a call and its result."""
    add = server.llm.engine.add

    def add_if_informed(request):
        prompt = server.llm.tokenizer.decode(request.output.prompt)
        informed = re.search(r'weather\({"city": "(Oslo|Lima)"}\) returned: 21 C', prompt)
        dictate(server.llm, "Sunny." if informed else "What?")
        add(request)

    server.llm.engine.add = add_if_informed


@pytest.mark.parametrize("streams", [False, True])
def test_openai_chat(server, streams):
    chat = server.client.chat.completions

    def ask(messages, **more):
        strict = [{"type": "function", "function": FUNCTION | {"strict": "tool_choice" in more}}]
        if not streams or not more:
            return chat.create(model="served", messages=messages, tools=strict, **more).choices[0]
        with chat.stream(model="served", messages=messages, tools=strict, **more) as stream:
            return stream.get_final_completion().choices[0]

    first = ask(user("Weather?"), tool_choice=NAMED)
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and not first.message.content
    assert json.loads(call.function.arguments) in ARGUMENTS
    answer_the_result(server)
    second = ask(
        [*user("Weather?"), first.message, {"role": "tool", "tool_call_id": call.id, "content": "21 C"}]
    )
    assert (second.message.content, second.finish_reason) == ("Sunny.", "stop")


def test_openai_parse(server):
    chat = server.client.chat.completions.parse(model="served", messages=user("Hi"), response_format=Verdict)
    response = server.client.responses.parse(model="served", input="Hi", text_format=Verdict)
    assert (
        isinstance(response.output_parsed, Verdict)
        and chat.choices[0].message.parsed == response.output_parsed
    )


def test_openai_chat_with_reasoning_and_parallel_calls(server):
    dictate(server.llm, TWO_CALLS)
    chat, settings = (
        server.client.chat.completions,
        {"model": "served", "messages": user("Hi"), "tools": TOOLS},
    )
    whole, chunks = chat.create(**settings), list(chat.create(**settings, stream=True))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    for reply in (type(whole).model_validate(whole.to_dict()), state.get_final_completion()):
        [choice] = reply.choices
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Both.",
            "Looking.",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert len({call.id for call in message.tool_calls}) == 2


def test_openai_responses(server):
    create, tools = server.client.responses.create, [{"type": "function", **FUNCTION}]
    first = create(
        model="served", input="Weather?", tools=tools, tool_choice={"type": "function", "name": "weather"}
    )
    [call] = type(first).model_validate(first.to_dict()).output
    assert json.loads(call.arguments) in ARGUMENTS
    answer_the_result(server)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21 C"}
    resent = create(model="served", input=[*user("Weather?"), *first.output, result], tools=tools)
    recalled = create(model="served", input=[result], tools=tools, previous_response_id=first.id, store=False)
    assert resent.output_text == recalled.output_text == "Sunny."
    assert resent.usage.input_tokens == recalled.usage.input_tokens
    with pytest.raises(openai.NotFoundError, match="whole conversation"):
        create(model="served", input="And?", previous_response_id=recalled.id)
    assert create(model="served", input="Hi", max_output_tokens=1).status == "incomplete"


def test_openai_responses_streamed(server):
    dictate(server.llm, TWO_CALLS)
    settings = {"model": "served", "input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    events = list(server.client.responses.create(**settings, stream=True))
    for number, event in enumerate(events):
        assert type(event).model_validate(event.to_dict()).sequence_number == number
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == "Looking."
    with server.client.responses.stream(**settings) as stream:
        reasoning, text, *calls = stream.get_final_response().output
    assert (reasoning.content[0].text, text.content[0].text) == ("Both.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS


def test_anthropic(server):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
    server.on_exit(client.close)
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    settings = {"model": "served", "system": "Be short.", "tools": tools, "messages": user("Weather?")}
    first = client.messages.create(
        **settings, max_tokens=4096, tool_choice={"type": "tool", "name": "weather"}
    )
    [call] = type(first).model_validate(first.to_dict()).content
    assert first.stop_reason == "tool_use" and call.input in ARGUMENTS
    assert client.messages.count_tokens(**settings).input_tokens == first.usage.input_tokens

    dictate(server.llm, TWO_CALLS)
    with client.messages.stream(**settings, max_tokens=500) as stream:
        streamed = stream.get_final_message()
    thinking, text, *calls = streamed.content
    assert (thinking.thinking, text.text, [each.input for each in calls]) == ("Both.", "Looking.", ARGUMENTS)
    stopped = client.messages.create(**settings, max_tokens=500, stop_sequences=["never", "ing."])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Look",
        "stop_sequence",
        "ing.",
    )

    answer_the_result(server)
    for earlier, used in [(first, call), (streamed, calls[0])]:
        result = {"type": "tool_result", "tool_use_id": used.id, "content": "21 C"}
        messages = [*user("Weather?"), {"role": "assistant", "content": earlier.content}, *user([result])]
        second = client.messages.create(**settings | {"messages": messages}, max_tokens=50)
        assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="other").messages.create(**settings, max_tokens=1)
    assert refusal.value.body["type"] == "error"


def test_langchain(server):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="served", base_url=f"{server.url}/v1", api_key="key", max_retries=0)
    assert isinstance(model.with_structured_output(Verdict).invoke("Hi"), Verdict)
    first = model.bind_tools(TOOLS, tool_choice="weather").invoke("Weather?")
    [call] = first.tool_calls
    assert call["args"] in ARGUMENTS
    answer_the_result(server)
    messages = [HumanMessage("Weather?"), first, ToolMessage("21 C", tool_call_id=call["id"])]
    assert "".join(chunk.content for chunk in model.bind_tools(TOOLS).stream(messages)) == "Sunny."


def test_litellm(server):
    import litellm

    litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
    settings = {"model": "openai/served", "api_base": f"{server.url}/v1", "api_key": "key", "tools": TOOLS}
    first = litellm.completion(**settings, messages=user("Weather?"), tool_choice=NAMED).choices[0].message
    [call] = first.tool_calls
    assert json.loads(call.function.arguments) in ARGUMENTS
    answer_the_result(server)
    result = {"role": "tool", "tool_call_id": call.id, "name": "weather", "content": "21 C"}
    chunks = litellm.completion(**settings, messages=[*user("Weather?"), first, result], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Sunny."


def chunks_of(server, path, body):
    response = server.http.post(path, json=body, headers={"Authorization": "Bearer key"})
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_open_webuis_request(server):
    answer_the_result(server)
    call = {
        "index": 0,
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
    }
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21 C"},
    ]
    body = {
        "model": "served", "messages": [*user("Weather?"), *turns], "tools": TOOLS, "stream": True,
        "stream_options": {"include_usage": True}, "temperature": 0.8, "top_p": 0.9, "top_k": 40,
        "max_tokens": 128, "frequency_penalty": 0.0, "presence_penalty": 0.0, "repeat_penalty": 1.0,
        "min_p": 0.0, "seed": 0, "reasoning_effort": "medium", "stop": ["\n\n"], "logit_bias": {},
    }  # fmt: skip
    *chunks, _ = chunks_of(server, "/v1/chat/completions", body)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "Sunny."


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "repetition_penalty": 1.0, "max_tokens": 40, "logprobs": None}),
        (
            "/v1/chat/completions",
            {"messages": user([{"type": "text", "text": "Hi"}]), "max_completion_tokens": 40},
        ),
    ],
)
def test_the_requests_of_vllms_benchmark(server, path, body):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    common = {"model": "served", "stream": True, "stream_options": usage, "ignore_eos": True, "top_k": -1}
    *chunks, last = chunks_of(server, path, body | common)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == last["usage"]["completion_tokens"] == 40
    assert not last["choices"] and {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {
        last["usage"]["prompt_tokens"]
    }
