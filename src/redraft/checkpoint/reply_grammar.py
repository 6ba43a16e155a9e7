"""The grammar of a chat reply that must call a tool, may call one, or must first end its reasoning."""

from collections.abc import Sequence
from dataclasses import replace

from redraft.checkpoint.call_formats import CallFormat
from redraft.checkpoint.call_formats.lark import ANY_TEXT, Lark, is_plain_object
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import Json, Tools
from redraft.decoding.json_schema import prepared

GAP = r"/\n{0,2}/"


def reply_grammar(
    tokenizer: Tokenizer, prompt: Sequence[int], tools: Tools | None, answer: str | None = None
) -> str | None:
    """In Lark, or None if it would add nothing. `answer` is an expression for a reply that is not a call."""
    style, lark = tokenizer.call_format, Lark(tokenizer.markers)
    reasoning = f"{lark.text_through(style.reasoning_closer)} {GAP}"
    is_reasoning = tokenizer.opens_reasoning(prompt)
    if not is_reasoning and tokenizer.id_of(style.reasoning_switch) in prompt:
        is_reasoning, reasoning = True, f"({lark.literal(style.reasoning_opener)} {reasoning})?"
    if not tools:
        return lark.source(f"{reasoning} {answer}") if answer and is_reasoning else None
    any_strict = any(function.get("strict") for function in tools.functions.values())
    if not (tools.required or answer or any_strict or not tools.parallel):
        return None

    # A model that was never taught to make several calls repeats its first, which would then be run twice.
    is_taught = tokenizer.chat_template.reads("tools", {"tools": tools.definitions})
    after_opener = _after_opener(lark, style, replace(tools, parallel=tools.parallel and is_taught))
    calls = f"{lark.literal(style.opener)} {after_opener}"
    if tools.required:
        reply = calls
    elif answer:
        reply = f"({calls} | {answer})"
    elif style.opener:
        reply = f"({lark.text_through(style.opener)} {after_opener} | {ANY_TEXT})"
    else:
        reply = f"({calls} | /[^{{](?s:.*)/)"

    if is_reasoning:
        return lark.source(f"{reasoning} {reply}")
    if not (tools.required or answer) and style.reasoning_closer in lark.markers:
        # Free text cannot hold the markers' tokens, so reasoning has to be allowed by name.
        return lark.source(
            f"({lark.literal(style.reasoning_opener)} {lark.text_through(style.reasoning_closer)})? {reply}"
        )
    return lark.source(reply)


def _after_opener(lark: Lark, style: CallFormat, tools: Tools) -> str:
    """The rest of the first call, and any others."""
    options = []
    for name, function in tools.functions.items():
        lark.strict = bool(function.get("strict"))
        options.append(style.call_rule(lark, name, _arguments_schema(function)))
    rest = lark.rule(
        f"{style.body_rule(lark, lark.either(options), tools.parallel)} {lark.literal(style.closer)}"
    )
    if style.separator is None or not tools.parallel:
        return rest
    return f"{rest} ({lark.literal(style.separator + style.opener)} {rest})*"


def _arguments_schema(function: Json) -> Json:
    schema = {"type": "object"} | prepared(dict(function.get("parameters") or {"properties": {}}))
    lists_none = is_plain_object(schema) and not schema["properties"]
    return schema | {"additionalProperties": False} if lists_none else schema
