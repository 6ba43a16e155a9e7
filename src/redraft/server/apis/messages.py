"""Anthropic's /v1/messages."""

import json
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import parse_tools, template_arguments
from redraft.server.apis.reply import Block, BlockReply, event
from redraft.server.backend import Call
from redraft.server.errors import ApiError
from redraft.server.protocol import ConversationBody, Items, Json, Lenient, Stops, Strict, schema_of

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# The type of each kind of block's deltas, and the key of their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Text(Lenient):
    type: Literal["text"]
    text: str


class Thinking(Lenient):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_call(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class ToolResult(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Text] | None = None
    is_error: bool | None = None

    def as_message(self) -> Json:
        text = _joined(self.content)
        return {
            "role": "tool",
            "tool_call_id": self.tool_use_id,
            "content": f"Error: {text}" if self.is_error else text,
        }


class Turn(Strict):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]

    def as_messages(self) -> list[Json]:
        """Each result is a message of its own, ahead of whatever else the turn says."""
        blocks = self.content if isinstance(self.content, list) else [Text(type="text", text=self.content)]
        results = [each.as_message() for each in blocks if isinstance(each, ToolResult)]
        message: Json = {
            "role": self.role,
            "content": _joined([each for each in blocks if isinstance(each, Text)]),
        }
        if thoughts := [each.thinking for each in blocks if isinstance(each, Thinking)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [each.as_call() for each in blocks if isinstance(each, ToolUse)]:
            message["tool_calls"] = calls
        return results if results and len(results) == len(blocks) else [*results, message]


class Tool(Lenient):
    type: Literal["custom"] | None = None  # the others run on Anthropic's own servers
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def as_function(self) -> Json:
        function = self.model_dump(exclude={"type", "input_schema"}, exclude_none=True)
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Lenient):
    format: Json | None = None


class MessagesBody(ConversationBody):
    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[Text] | None = None
    stop_sequences: Stops | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Json | None = None
    output_config: OutputConfig = OutputConfig()

    def prompts(self) -> Sequence[list[Json]]:
        system = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        return [[*system, *(message for turn in self.messages for message in turn.as_messages())]]

    def translated(self) -> Json:
        choice = self.tool_choice
        own = {
            "stop": self.stop_sequences,
            "tools": [tool.as_function() for tool in self.tools],
            "tool_choice": TOOL_CHOICES.get(
                choice.type, {"type": "function", "function": {"name": choice.name}}
            ),
            "parallel_tool_calls": self.parallel_tool_calls and not choice.disable_parallel_tool_use,
            "json_schema": schema_of(self.output_config.format, "output_config.format"),
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        thinking = self.thinking_if(self.thinking.get("type") != "disabled" if self.thinking else None)
        return super().translated() | own | thinking

    def count_tokens(self, tokenizer: Tokenizer) -> Json:
        options, [messages] = self.options(), self.prompts()
        arguments = template_arguments(
            options.chat_template_kwargs, parse_tools(options.tools, options.tool_choice)
        )
        ids = tokenizer.encode_chat(
            messages, arguments, continue_final_message=options.continue_final_message
        )
        return {"input_tokens": len(ids)}


class MessagesReply(BlockReply):
    def __init__(self, call: Call, model: str) -> None:
        super().__init__(call)
        self.header = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def as_json(self) -> Json:
        return (
            self.header
            | {"content": list(map(_content, self.blocks)), "usage": self._usage()}
            | self._ending()
        )

    async def events(self) -> AsyncIterator[str]:
        yield _event("message_start", message=self.as_json())
        try:
            async for change, block, piece in self.changes():
                if change == "open":
                    yield _event("content_block_start", index=block.index, content_block=_content(block))
                elif change == "grow":
                    kind, key = DELTAS[block.kind]
                    yield _event("content_block_delta", index=block.index, delta={"type": kind, key: piece})
                else:
                    yield _event("content_block_stop", index=block.index)
        except ApiError as error:
            yield event(error.anthropic_body(), named=True)
            return
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def _ending(self) -> Json:
        stop = self.last.stop_string if self.last else None
        if not self.result:
            reason = None
        elif self.result.finish_reason == "length":
            reason = "max_tokens"
        elif any(block.call for block in self.blocks):
            reason, stop = "tool_use", None
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """This API counts cached tokens apart from the others."""
        cached = self.result.cached_tokens if self.result else 0
        return {
            "input_tokens": self.call.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": self.call.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    name, arguments = block.call["function"]["name"], json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call["id"], "name": name, "input": arguments}


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, named=True)


def _joined(content: str | list[Text] | None) -> str:
    return "\n".join(each.text for each in content) if isinstance(content, list) else content or ""
